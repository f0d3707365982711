"""Coverage-guided fuzzing of the GGUF and safetensors readers. It needs `pip install atheris`.

    python tests/fuzz/fuzz_readers.py -max_total_time=120 -timeout=5 -malloc_limit_mb=256

Arguments go to libFuzzer, which saves a failing input in the current folder. Give that file's name to run it again.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np
from gguf_files import small_files
from safetensors.numpy import save_file

with atheris.instrument_imports(include=["tilefill"]):
    from readers import survive, use_gguf, use_safetensors

HEADER_BYTES = 1536


def mutate(data, max_size, seed):
    """Most changes keep to the header and to its length, since nearly any other is refused at once or only a weight."""
    if seed % 4 == 0 or len(data) <= HEADER_BYTES:
        return atheris.Mutate(data, max_size)
    start = seed // 4 % HEADER_BYTES
    piece = data[start : start + 16]
    changed = atheris.Mutate(piece, len(piece))
    return data[:start] + changed + data[start + len(changed) :]


def main():
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as scratch:
        path, corpus = Path(scratch, "input"), Path(scratch, "corpus")
        corpus.mkdir()
        small_files(corpus)
        save_file({"a": np.ones((3, 4), np.float32), "b": np.ones(5, np.float16)}, corpus / "small.safetensors")

        def one_input(data):
            path.write_bytes(data)
            survive(use_gguf, path)
            survive(use_safetensors, path)

        inputs = [] if any(not argument.startswith("-") for argument in sys.argv[1:]) else [str(corpus)]
        atheris.Setup([*sys.argv, *inputs], one_input, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
