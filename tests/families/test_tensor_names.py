"""Matching a checkpoint's tensors to a spec's."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tilefill.checkpoint.source import open_checkpoint
from tilefill.errors import CorruptFile, UnsupportedModel
from tilefill.families import describe, tensor_names

FIXTURES = Path(__file__).parents[1] / "fixtures"
TIED = load_file(FIXTURES / "llama" / "model.safetensors")
EMBEDDING = TIED["model.embed_tokens.weight"]
VECTOR = np.ones(32, ml_dtypes.bfloat16)


def names_of(folder, adapter=None):
    checkpoint = open_checkpoint(folder, adapter)
    return tensor_names(checkpoint, describe(checkpoint))


def tied_model(folder, changes):
    shutil.copy(FIXTURES / "llama" / "config.json", folder)
    tensors = {name: values for name, values in (TIED | changes).items() if values is not None}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "neutral", "name"),
    [
        ("llama", "layers.1.ffn_norm", "model.layers.1.post_attention_layernorm.weight"),
        ("qwen2", "layers.0.k_bias", "model.layers.0.self_attn.k_proj.bias"),
        ("qwen3", "layers.1.q_norm", "model.layers.1.self_attn.q_norm.weight"),
        ("llada", "layers.1.gate", "model.transformer.blocks.1.ff_proj.weight"),
        ("dream", "head", "lm_head.weight"),
    ],
)
def test_each_stored_tensor_is_used_once(family, neutral, name):
    names = names_of(FIXTURES / family)
    assert sorted(names.values()) == sorted(load_file(FIXTURES / family / "model.safetensors"))
    assert names[neutral] == name


def test_harmless_extras_are_ignored(tmp_path):
    extras = {"lm_head.weight": EMBEDDING.copy(), "model.layers.0.self_attn.rotary_emb.inv_freq": VECTOR}
    assert names_of(tied_model(tmp_path, extras)) == names_of(FIXTURES / "llama")


@pytest.mark.parametrize(
    ("name", "values", "error"),
    [
        ("model.norm.weight", None, CorruptFile),
        ("model.norm.weight", VECTOR, CorruptFile),
        ("model.layers.0.self_attn.o_proj.bias", VECTOR, UnsupportedModel),
        ("model.layers.2.input_layernorm.weight", VECTOR, UnsupportedModel),
        ("lm_head.weight", -EMBEDDING, CorruptFile),
    ],
)
def test_missing_misshapen_and_unexpected_tensors_are_named(tmp_path, name, values, error):
    with pytest.raises(error, match=name):
        names_of(tied_model(tmp_path, {name: values}))


def test_an_adapter_on_the_unused_copy_of_a_tied_head_is_refused(tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 1}))
    factors = {"A": np.ones((1, 128), np.float32), "B": np.ones((288, 1), np.float32)}
    tensors = {f"base_model.model.lm_head.lora_{name}.weight": values for name, values in factors.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(UnsupportedModel, match="ties to its embedding"):
        names_of(tied_model(tmp_path, {"lm_head.weight": EMBEDDING.copy()}), adapter)
