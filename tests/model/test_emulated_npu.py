"""Real weights on the Hexagon emulator, against the CPU. A pass takes up to a minute: `pytest -m slow`."""

import numpy as np
import pytest
from support import require_accelerator

import tilefill
from tilefill.backends.cpu import CpuBackend

pytestmark = pytest.mark.slow
NEAR_TIE = 0.25
"""In logits. The CPU's int8 activations alone move them by about this much."""


def assert_equal_or_parted_at_a_near_tie(tokens, wanted, logits_before):
    parted = next(
        (at for at, pair in enumerate(zip([*tokens, -1], [*wanted, -1], strict=False)) if pair[0] != pair[1]), None
    )
    if parted is not None:
        assert parted < min(len(tokens), len(wanted)), (tokens, wanted)
        logits = logits_before(parted)
        assert abs(logits[tokens[parted]] - logits[wanted[parted]]) < NEAR_TIE, (tokens, wanted)


def test_greedy_tokens():
    require_accelerator("hexagon")
    npu, cpu = (
        tilefill.load("HuggingFaceTB/SmolLM2-135M-Instruct", device=each, context=128) for each in ("hexagon", "cpu")
    )
    prompt = cpu.tokenize(
        "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n", parse_special=True
    )
    actual, wanted = (model.generate(prompt, max_tokens=8) for model in (npu, cpu))
    print(actual.text, wanted.text, sep="\n")
    assert (actual.stats.device, len(actual.tokens)) == ("hexagon", 8)
    assert_equal_or_parted_at_a_near_tie(
        actual.tokens, wanted.tokens, lambda at: cpu.logits(prompt + wanted.tokens[:at])[-1]
    )


def test_diffusion_on_both_paths(monkeypatch, tmp_path):
    require_accelerator("hexagon")
    npu = tilefill.load("demo-diffusion", device="hexagon", context=128)
    npu._runtime.cost.save(tmp_path / "npu.json")
    cpu = tilefill.load("demo-diffusion", device="cpu", context=128, cost_profile=tmp_path / "npu.json")
    # Both paths need work: drafts past the first block to check, and masks that the first window did not reach.
    options = {"prompt": "Sort these numbers: 9, 6, 4, 1, 0, 8, 2, 5", "max_tokens": 24}
    options["decoder"] = tilefill.Diffusion(block=8, window=16)
    wanted = cpu.generate(**options)
    beside, run = [], CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda self, batch: beside.append(len(batch.tokens)) or run(self, batch))
    actual = npu.generate(**options)
    print(actual.text, wanted.text, actual.stats.rows, beside, sep="\n")
    assert 0 < np.sum(beside) < actual.stats.rows
    assert actual.tokens == wanted.tokens
