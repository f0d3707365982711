"""Families and features whose oracle is transformers."""

import json

import pytest
from safetensors.numpy import load_file
from support import FIXTURES, relative_error

import tilefill

NEMOTRON_ROPE = json.loads((FIXTURES / "nemotron" / "config.json").read_text())["rope_parameters"]
QWEN3_ROPE = json.loads((FIXTURES / "qwen3-yarn" / "config.json").read_text())["rope_parameters"]

pytestmark = pytest.mark.filterwarnings("ignore:.*is unverified")


def error_of(folder, device):
    expected = load_file(folder / "expected.safetensors")
    with tilefill.load(folder, quant="f32", kv="f32", device=device) as model:
        actual = model.logits(expected.pop("input_ids"))
    [outputs] = expected.values()
    assert actual.shape == outputs.shape
    return relative_error(actual, outputs)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["mistral", "smollm3", "qwen3-yarn", "llama-reward", "nemotron"])
def test_logits(with_tokenizer, name, device):
    assert error_of(with_tokenizer(name), device) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"sliding_window": 12}),
        ("smollm3", {"sliding_window": 12}),
        ("smollm3", {"no_rope_layers": [1, 1, 1]}),
        ("qwen3-yarn", {"rope_parameters": QWEN3_ROPE | {"attention_factor": 1}}),
        ("nemotron", {"rope_parameters": NEMOTRON_ROPE | {"factor": 8}}),
        ("nemotron", {"rope_parameters": NEMOTRON_ROPE | {"llama_4_scaling_beta": 0}}),
    ],
)
def test_each_fixture_is_sensitive_to_its_feature(with_tokenizer, name, changes):
    config = with_tokenizer(name) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert error_of(config.parent, "reference") > 0.02
