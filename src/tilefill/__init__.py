"""On-device LLM inference that fills the matrix unit's idle rows. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilefill.errors import (
    ContextOverflow,
    CorruptFile,
    DeviceUnavailable,
    InvalidOption,
    ModelNotFound,
    OutOfMemory,
    TilefillError,
    UnsupportedModel,
)

if TYPE_CHECKING:
    from tilefill.decoding.diffusion.options import Diffusion
    from tilefill.model.model import Model, load
    from tilefill.model.results import Chunk, Result, Stats

__all__ = [
    "Chunk",
    "ContextOverflow",
    "CorruptFile",
    "DeviceUnavailable",
    "Diffusion",
    "InvalidOption",
    "Model",
    "ModelNotFound",
    "OutOfMemory",
    "Result",
    "Stats",
    "TilefillError",
    "UnsupportedModel",
    "load",
]

# Imported at first use, so that the command line starts, and can be interrupted cleanly, before NumPy loads.
_HOMES = {
    "Diffusion": "decoding.diffusion.options",
    "Model": "model.model",
    "load": "model.model",
    "Chunk": "model.results",
    "Result": "model.results",
    "Stats": "model.results",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilefill' has no attribute {name!r}")
    return getattr(import_module(f"tilefill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
