"""Model families: each turns its own configs and tensor names into the neutral ones of a ModelSpec."""

from tilefill.families.registry import describe, tensor_names

__all__ = ["describe", "tensor_names"]
