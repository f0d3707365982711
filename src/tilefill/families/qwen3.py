"""Qwen3: Qwen2 without the biases, and with an RMSNorm on each head's queries and keys."""

from dataclasses import replace

from tilefill.families.config import Config
from tilefill.families.family import Family
from tilefill.families.qwen2 import qwen_spec
from tilefill.graph.spec import ModelSpec


def describe(config: Config, generation: Config) -> ModelSpec:
    config.require(attention_bias=(False,), is_causal=(True,))  # That bias is on the output projection too.
    return replace(qwen_spec("qwen3", config.with_defaults({"head_dim": 128}), generation), qk_norm=True)


FAMILY = Family("qwen3", ("Qwen3ForCausalLM",), "qwen3", describe)
