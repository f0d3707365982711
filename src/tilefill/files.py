"""Reading and writing small files, with every failure turned into a refusal."""

import codecs
import contextlib
import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from tilefill.errors import CorruptFile, InvalidOption, TilefillError

MAX_JSON_DEPTH = 64

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
    (codecs.BOM_UTF8, "UTF-8"),
)


def decode_text(data: bytes, name: str, *, error: type[TilefillError] = InvalidOption) -> str:
    """Decode as the byte order mark says, else as strict UTF-8; never by the locale."""
    mark, encoding = next((pair for pair in _BYTE_ORDER_MARKS if data.startswith(pair[0])), (b"", "UTF-8"))
    body = data[len(mark) :]
    try:
        return body.decode(encoding)
    except UnicodeDecodeError as cause:
        line = body[: cause.start].decode(encoding).count("\n") + 1
        raise error(f"{name}, line {line}: not valid {encoding} ({cause.reason}); save it as UTF-8 text") from None


def read_text(path: Path, *, limit: int | None = None, error: type[TilefillError] = InvalidOption) -> str:
    """Read a file or pipe of at most `limit` bytes, leaving its line endings as they are."""
    try:
        with path.open("rb") as file:
            # A pipe has no size to ask for, so read one byte too many.
            data = file.read(-1 if limit is None else limit + 1)
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror or cause}; check the path and its permissions") from None
    if limit is not None and len(data) > limit:
        size = f"{limit >> 20} MiB" if limit and limit % 2**20 == 0 else f"{limit} bytes"
        raise error(f"{path} is over the limit of {size}; use a smaller file")
    return decode_text(data, str(path), error=error)


def parse_json(text: str, name: str, *, error: type[TilefillError] = CorruptFile) -> Any:
    remedy = "correct it or get a fresh copy"
    too_deep = f"{name}: JSON is nested over {MAX_JSON_DEPTH} deep; {remedy}"
    try:
        value = json.loads(text)
    except json.JSONDecodeError as cause:
        raise error(f"{name}, line {cause.lineno}: not valid JSON ({cause.msg}); {remedy}") from None
    except RecursionError:
        raise error(too_deep) from None
    except ValueError:
        raise error(f"{name}: a JSON number has too many digits; {remedy}") from None
    if _is_nested_too_deep(value):
        raise error(too_deep)
    return value


def _is_nested_too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(level)


def read_json(path: Path, *, error: type[TilefillError] = CorruptFile) -> dict[str, Any]:
    value = parse_json(read_text(path, error=error), str(path), error=error)
    if not isinstance(value, dict):
        raise error(f"{path} does not hold a JSON object; correct it or get a fresh copy")
    return value


def write_atomically(path: Path, data: str | bytes) -> None:
    """Readers see the old file or the whole new one, never a part. Missing folders are created."""
    temporary = path.parent / f".{os.urandom(8).hex()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as cause:
        raise TilefillError(
            f"cannot write {path}: {cause.strerror or cause}; check the path, its permissions and the free space"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def cache_root() -> Path:
    chosen = os.environ.get("TILEFILL_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("tilefill", appauthor=False)
