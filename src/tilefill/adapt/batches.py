"""Training text on disk, a batch to a file, so that a stopped run need not write it again."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilefill.errors import CorruptFile
from tilefill.files import write_atomically


def write_batch(path: Path, arrays: Iterable[ArrayLike]) -> None:
    saved = io.BytesIO()
    np.savez(saved, *arrays)
    write_atomically(path, saved.getvalue())


def read_batch(path: Path, run: Path) -> list[NDArray[Any]]:
    """`run` is the folder that is of no use without it."""
    try:
        with np.load(path) as saved:
            return list(saved.values())
    except (OSError, EOFError, ValueError, BadZipFile):
        raise CorruptFile(f"{path} is damaged; remove {run} and train again") from None
