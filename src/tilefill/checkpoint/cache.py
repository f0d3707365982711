"""The disposable cache of packed folders."""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from tilefill.checkpoint.packed import Packed, new_folder, open_packed
from tilefill.errors import CorruptFile, TilefillError, UnsupportedModel
from tilefill.files import cache_root
from tilefill.progress import notice


def cached_pack(label: str, identity: str, origin: str, write: Callable[[Path], None]) -> Packed:
    """Open the cached folder for `identity`, writing it first if it is absent, damaged, or of another `origin`."""
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", label)[-60:].strip("-.")
    folder = cache_root() / "packed" / f"{readable}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}"
    with contextlib.suppress(CorruptFile, UnsupportedModel):
        if (packed := open_packed(folder)).origin == origin:
            return packed

    with _locked(folder):
        # Another process may have written it while this one waited.
        try:
            if folder.exists() and (packed := open_packed(folder)).origin == origin:
                return packed
        except (CorruptFile, UnsupportedModel):
            notice(f"The packed copy of {label} is damaged; packing it again.")
        scratch = folder.with_name(f"{folder.name}.partial")
        for stale in (folder, scratch):
            shutil.rmtree(stale, ignore_errors=True)
        with new_folder(folder, scratch):
            write(scratch)
        return open_packed(folder)


def _locked(folder: Path) -> contextlib.AbstractContextManager[object]:
    lock = FileLock(cache_root() / "locks" / folder.name)
    try:
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            notice("Waiting for another process that is packing this model.")
            return lock.acquire()
    except OSError as error:
        raise TilefillError(
            f"cannot write the cache {cache_root()}: {error.strerror}; set TILEFILL_CACHE to a writable folder"
        ) from error
