"""What is learnt by running a model on a device, kept in the cache so that later loads are quick and plan alike."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from tilefill import _native
from tilefill.checkpoint.packed import Packed
from tilefill.cost import CostTable
from tilefill.errors import DeviceUnavailable, InvalidOption, TilefillError
from tilefill.files import cache_root, read_json, write_atomically

_UNFINISHED = "its last self-test never finished, so its driver may have crashed"


def _path(folder: str, packed: Packed, conditions: object) -> Path:
    shapes = [(tensor.shape, tensor.format.name) for tensor in packed.tensors.values()]
    key = repr((conditions, shapes, packed.spec.heads, Path(_native.__file__).stat().st_size))
    return cache_root() / folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def kept_cost(packed: Packed, conditions: object, measure: Callable[[], CostTable]) -> CostTable:
    """Measured once for each build, shape of model and set of conditions."""
    path = _path("costs", packed, conditions)
    with contextlib.suppress(InvalidOption):
        return CostTable.load(path)
    cost = measure()
    with contextlib.suppress(TilefillError):  # a read-only cache costs time, not correctness
        cost.save(path)
    return cost


def kept_verdict(packed: Packed, conditions: object, test: Callable[[], None], retry: str | None) -> None:
    """Raises DeviceUnavailable unless `test` passes, or once did. With `retry`, a remedy, a failure stands."""
    path = _path("verdicts", packed, conditions)

    def keep(problem: str | None) -> None:
        with contextlib.suppress(TilefillError):
            write_atomically(path, json.dumps({"problem": problem}))

    try:
        known = read_json(path)["problem"]
    except (TilefillError, KeyError):
        pass
    else:
        if known is None:
            return
        if retry:
            raise DeviceUnavailable(f"{known}; {retry}")
    keep(_UNFINISHED)  # which stays if the driver takes the process down
    try:
        test()
    except DeviceUnavailable as error:
        keep(str(error))
        raise
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    keep(None)
