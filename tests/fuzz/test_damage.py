"""Damaged files give a result or a refusal, quickly and in bounded memory. fuzz_readers.py searches further."""

import json
import time
import tracemalloc

import numpy as np
import pytest
from fuzz.gguf_files import small_files
from fuzz.readers import survive, use_gguf, use_safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from tilefill.checkpoint.gguf.container import read_gguf
from tilefill.errors import CorruptFile

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SAFETENSORS = save({"a": np.ones((3, 4), np.float32), "b": np.ones(5, np.float16)}, {"format": "pt"})
EXTREMES = [0, 1, 9, 2**20, 2**26, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1, 0x7FC00000, 0x7C00]
patches = st.binary(min_size=1, max_size=2) | st.sampled_from(EXTREMES).map(
    lambda number: number.to_bytes(8, "little").rstrip(b"\0").ljust(4, b"\0")
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "weights"


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    paths = small_files(tmp_path_factory.mktemp("sound"))
    for each in paths:
        use_gguf(each)
    return paths


def check(use, path, data):
    path.write_bytes(data)
    tracemalloc.start()
    try:
        start = time.process_time()
        survive(use, path)
        assert time.process_time() - start < 5
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def patched(data, edits):
    data = bytearray(data)
    for position, patch in edits:
        data[position : position + len(patch)] = patch
    return data


@settings(max_examples=200)
@given(st.data())
def test_mutated_gguf(ggufs, path, data):
    sound = data.draw(st.sampled_from(ggufs))
    header = min(tensor.offset for tensor in read_gguf(sound).tensors.values())
    positions = st.sampled_from(range(header)) | st.sampled_from(range(sound.stat().st_size))
    edits = data.draw(st.lists(st.tuples(positions, patches), min_size=1, max_size=3))
    check(use_gguf, path, patched(sound.read_bytes(), edits))


def test_every_truncation_of_a_gguf_header_is_refused(ggufs, path):
    data = ggufs[-1].read_bytes()
    header = min(tensor.offset for tensor in read_gguf(ggufs[-1]).tensors.values())
    for size in (*range(1, header), *range(header, len(data), 101)):
        path.write_bytes(data[:size])
        with pytest.raises(CorruptFile, match="truncated"):
            read_gguf(path)


@given(st.lists(st.tuples(st.integers(0, len(SAFETENSORS)), patches), max_size=3), st.integers(0, 2 * len(SAFETENSORS)))
def test_mutated_safetensors(path, edits, size):
    check(use_safetensors, path, patched(SAFETENSORS, edits)[:size])


@given(
    dtype=st.sampled_from(["F32", "BF16", "I8", None]),
    shape=st.lists(st.sampled_from([0, 0, 1, 2, -1, 2**31, 2**62, 2**64, 0.5, True]), max_size=4) | st.just([1] * 70),
    size=st.sampled_from([0, 0, 2, 4, 8]),
)
def test_safetensors_with_any_shape(path, dtype, shape, size):
    header = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}).encode()
    check(use_safetensors, path, len(header).to_bytes(8, "little") + header + bytes(size))


@pytest.mark.parametrize("header", [b"[" * 100_000, b'{"a":' + b"9" * 10_000 + b"}"], ids=["deep", "long number"])
def test_safetensors_with_json_that_python_cannot_hold(path, header):
    check(use_safetensors, path, len(header).to_bytes(8, "little") + header)
