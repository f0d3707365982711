"""`--decoder FILE.py:NAME`"""

import hashlib
import sys
import types
from dataclasses import dataclass
from pathlib import Path

from tilefill.decoding.request import Decoder, Decoding, Request
from tilefill.errors import InvalidOption
from tilefill.files import read_text

_MODULE = "tilefill_own_decoder"


@dataclass(frozen=True)
class _FileDecoder:
    """Plain data, so that `eval` can record it, and refuse to resume once the file has changed."""

    name: str
    sha256: str

    def __call__(self, request: Request) -> Decoding:
        decoder: Decoder = getattr(sys.modules[_MODULE], self.name)
        return decoder(request)


def decoder_from_file(reference: str) -> Decoder:
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise InvalidOption(f"--decoder is {reference!r:.60}; give a Python file and a name in it, as FILE.py:NAME")
    source = read_text(Path(file))
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = file
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise InvalidOption(f"{file} raised {type(error).__name__}: {error}; run it with python to see where") from None
    if not callable(getattr(module, name, None)):
        raise InvalidOption(f"{file} defines no decoder named {name}; name a generator function that takes a Request")
    return _FileDecoder(name, hashlib.sha256(source.encode()).hexdigest())
