"""Model families: each turns its own configs and tensor names into the neutral ones of a ModelSpec."""

from tilefill.families.registry import caveats, describe
from tilefill.families.tensors import tensor_reader

__all__ = ["caveats", "describe", "tensor_reader"]
