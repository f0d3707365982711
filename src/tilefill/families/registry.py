"""Which family a checkpoint belongs to, and what that makes of its configs and tensors."""

import numpy as np

from tilefill.checkpoint.source import Checkpoint
from tilefill.errors import CorruptFile, UnsupportedModel
from tilefill.families import dream, llada, llama, qwen2, qwen3
from tilefill.families.adapted import as_diffusion_model
from tilefill.families.config import Config
from tilefill.families.family import Family
from tilefill.graph.spec import ModelSpec

FAMILIES: dict[str, Family] = {module.FAMILY.name: module.FAMILY for module in (llama, qwen2, qwen3, llada, dream)}

_COMPUTED_BUFFERS = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")
_SAMPLE_ROWS = slice(64)


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """The model that the configs describe. No weights are needed."""
    config = Config(f"config.json of {checkpoint.name}", checkpoint.config)
    generation = Config(f"generation_config.json of {checkpoint.name}", checkpoint.generation_config)
    spec = _family(config).describe(config, generation)
    if checkpoint.diffusion_config is None:
        return spec
    return as_diffusion_model(spec, Config(f"diffusion_config.json of {checkpoint.name}", checkpoint.diffusion_config))


def tensor_names(checkpoint: Checkpoint, spec: ModelSpec) -> dict[str, str]:
    """The checkpoint's name for each of the spec's tensors, provided that it holds those and no others."""
    family, stored = FAMILIES[spec.family], checkpoint.shapes()
    remedy = "check that its config.json and its weights are of the same model, or download it again"
    names = {}
    for neutral, shape in spec.tensor_shapes().items():
        name = names[neutral] = family.tensor_name(neutral)
        if name not in stored:
            raise CorruptFile(f"{checkpoint.name} lacks the tensor {name}; {remedy}")
        if stored[name] != shape:
            raise CorruptFile(f"{checkpoint.name} has {name} of shape {stored[name]} in place of {shape}; {remedy}")
    for name in sorted(stored.keys() - names.values()):
        if name == family.tensor_name("head"):
            _check_tied_copy(checkpoint, name, names["embed"])
        elif not name.endswith(_COMPUTED_BUFFERS):
            raise UnsupportedModel(f"{checkpoint.name} has the tensor {name}, unexpected in {family.name}; {remedy}")
    return names


def _family(config: Config) -> Family:
    architectures = config.get("architectures", [])
    if not isinstance(architectures, list):
        raise config.invalid("architectures", "a list of names")
    for family in FAMILIES.values():
        if architectures:
            if architectures[0] in family.architectures:
                return family
        elif family.model_type and family.model_type == config.get("model_type"):
            return family
    supported = ", ".join(family.architectures[0] for family in FAMILIES.values())
    key = "model_type" if not architectures and config.has("model_type") else "architectures"
    raise config.unsupported(key, f"use a model whose architectures entry is one of {supported}")


def _check_tied_copy(checkpoint: Checkpoint, head: str, embed: str) -> None:
    """A tied model's stored head goes unused, which is right only if it is the embedding over again."""
    if checkpoint.is_adapted(head):
        raise UnsupportedModel(
            f"an adapter changes {head}, which {checkpoint.name} ties to its embedding; "
            "untie the head and merge the adapter with PEFT, then load the result"
        )
    if not np.array_equal(checkpoint.read(head, _SAMPLE_ROWS), checkpoint.read(embed, _SAMPLE_ROWS)):
        raise CorruptFile(
            f"{checkpoint.name} ties its head to its embedding, yet stores a different {head}; "
            "turn the tying off in its config.json to use that head"
        )
