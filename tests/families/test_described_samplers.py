"""Samplers with no reference fixture, against uncached loops written from their descriptions."""

from functools import cache

import numpy as np
import pytest
from float64_model import Float64Model, softmax
from safetensors.numpy import load_file
from support import FIXTURES, relative_error

import tilefill
from tilefill import Diffusion

BLOCK, PAD, MASK = 32, 280, 284
MAX_TOKENS, MAX_EDIT_PASSES = 40, 16
EXACT = {"quant": "f32", "kv": "f32"}
QWEN3, NEMOTRON = Float64Model(FIXTURES / "dllm-qwen3"), Float64Model(FIXTURES / "nemotron")

pytestmark = pytest.mark.filterwarnings("ignore:.*is unverified")
around_a_block = pytest.mark.parametrize("length", [BLOCK - 1, BLOCK, BLOCK + 1])


@pytest.fixture(scope="module", params=["reference", "cpu"])
def bd3lm(request):
    return tilefill.load(FIXTURES / "dllm-qwen3", variant="bd3lm", device=request.param, threads=1, **EXACT)


@pytest.fixture(scope="module", params=["reference", "cpu"])
def nemotron(request, with_tokenizer):
    return tilefill.load(with_tokenizer("nemotron"), device=request.param, threads=1, **EXACT)


@pytest.fixture(scope="module")
def llada21():
    return tilefill.load(FIXTURES / "llada2", variant="2.1", device="cpu", threads=1, **EXACT)


def prompt_of(length):
    return np.random.default_rng(length).integers(256, size=length).tolist()


def unmask(block, probabilities, threshold):
    """Commit the most confident mask, and any others above the threshold."""
    confidence = np.where(block == MASK, probabilities.max(axis=1), -1)
    chosen = confidence > (threshold or 1)
    chosen[confidence.argmax()] = True
    block[chosen] = probabilities.argmax(axis=1)[chosen]


def filled(text, block, logits_of, threshold):
    block = np.array(block)
    while MASK in block:
        unmask(block, softmax(logits_of([*text, *block])[-BLOCK:]), threshold)
    return text + block.tolist()


def padded_logits(tokens):
    """Pads on the left make whole blocks. They are hidden, and take no position."""
    pads = -len(tokens) % BLOCK
    index = np.arange(pads + len(tokens))
    sees = (index // BLOCK <= index[:, None] // BLOCK) & (index >= pads)
    return QWEN3.logits([PAD] * pads + tokens, sees, np.maximum(index - pads, 0))[pads:]


@cache
def bd3lm_sample(length, threshold):
    text = prompt = prompt_of(length)
    while len(text) < len(prompt) + MAX_TOKENS:
        text = filled(text, [MASK] * BLOCK, padded_logits, threshold)
    return text[len(prompt) :][:MAX_TOKENS]


def nemotron_logits(tokens, open_rows=BLOCK):
    sees = np.tri(len(tokens), dtype=bool)
    sees[len(tokens) - open_rows :] = True
    return NEMOTRON.logits(tokens, sees)


@cache
def nemotron_sample(length, threshold):
    text = prompt = prompt_of(length)
    while len(text) < len(prompt) + MAX_TOKENS:
        first = nemotron_logits(text, open_rows=0)[-1].argmax()
        text = filled(text, [first] + [MASK] * (BLOCK - 1), nemotron_logits, threshold)
    return text[len(prompt) :][:MAX_TOKENS]


def editing_sample(model, prompt, threshold, edit_threshold):
    """The new tokens, and how many edits were made on the way."""
    ends = range((len(prompt) // BLOCK + 1) * BLOCK, len(prompt) + MAX_TOKENS + BLOCK, BLOCK)
    canvas, edits = np.array(prompt + [MASK] * (ends[-1] - len(prompt))), 0
    for end in ends:
        start = max(end - BLOCK, len(prompt))
        block, mask_free_passes = canvas[start:end], 0
        while mask_free_passes < MAX_EDIT_PASSES:
            probabilities = softmax(model.logits(canvas[:end].tolist())[start:].astype(np.float64))
            best = probabilities.argmax(axis=1)
            edited = (block != MASK) & (best != block) & (probabilities.max(axis=1) > edit_threshold)
            if MASK in block:
                unmask(block, probabilities, threshold)
            elif edited.any():
                mask_free_passes += 1
            else:
                break
            block[edited] = best[edited]
            edits += edited.sum()
    return canvas[len(prompt) :][:MAX_TOKENS].tolist(), edits


@pytest.mark.parametrize(("name", "sees"), [("dllm-qwen3", np.ones((45, 45))), ("nemotron", np.tri(45))])
def test_the_float64_model_matches_the_fixtures(name, sees):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    assert relative_error(Float64Model(FIXTURES / name).logits(expected["input_ids"], sees), expected["logits"]) < 1e-5


@around_a_block
def test_bd3lm_logits(bd3lm, length):
    tokens = prompt_of(length + BLOCK)
    assert relative_error(bd3lm.logits(tokens), padded_logits(tokens)) < 1e-4


@around_a_block
@pytest.mark.parametrize("threshold", [None, 0.5])
def test_bd3lm_samples(bd3lm, length, threshold):
    result = bd3lm.generate(prompt_of(length), max_tokens=MAX_TOKENS, decoder=Diffusion("exact", threshold=threshold))
    assert result.tokens == bd3lm_sample(length, threshold)


@around_a_block
@pytest.mark.parametrize("threshold", [None, 0.7])
def test_nemotron_samples(nemotron, length, threshold):
    decoder = Diffusion("exact", threshold=threshold)
    result = nemotron.generate(prompt_of(length), max_tokens=MAX_TOKENS, decoder=decoder)
    assert result.tokens == nemotron_sample(length, threshold)


@around_a_block
@pytest.mark.parametrize(("threshold", "edit_threshold"), [(None, None), (0.7, 0.5), (0.5, 0.0)])
def test_llada21_samples(llada21, length, threshold, edit_threshold):
    decoder = Diffusion("exact", threshold=threshold, edit_threshold=edit_threshold)
    result = llada21.generate(prompt_of(length), max_tokens=MAX_TOKENS, decoder=decoder)
    expected, edits = editing_sample(
        llada21, prompt_of(length), threshold, 0.9 if edit_threshold is None else edit_threshold
    )
    assert edits
    assert result.tokens == expected
