"""Opening models that are on disk."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tilefill.checkpoint.source import open_checkpoint
from tilefill.errors import CorruptFile, InvalidOption, ModelNotFound, UnsupportedModel

FIXTURE = Path(__file__).parents[1] / "fixtures" / "qwen2"
WEIGHTS = load_file(FIXTURE / "model.safetensors")
SHAPES = {name: values.shape for name, values in WEIGHTS.items()}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "мой model", ignore=shutil.ignore_patterns("expected.*", "*.gguf"))


@pytest.fixture
def sharded(folder):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    weight_map = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(WEIGHTS)}
    for shard in set(weight_map.values()):
        save_file({name: WEIGHTS[name] for name in WEIGHTS if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_threads_read_every_shard_as_the_library_does(sharded):
    checkpoint = open_checkpoint(sharded)
    assert checkpoint.shapes() == SHAPES
    with ThreadPoolExecutor(4) as pool:
        for name, values in zip(WEIGHTS, pool.map(checkpoint.read, WEIGHTS), strict=True):
            assert WEIGHTS[name].dtype == ml_dtypes.bfloat16
            np.testing.assert_array_equal(values, WEIGHTS[name].astype(np.float32), strict=True)


def test_shards_are_found_without_an_index(sharded):
    (sharded / "model.safetensors.index.json").unlink()
    assert open_checkpoint(sharded).shapes() == SHAPES


def test_a_missing_shard_is_named(sharded):
    (sharded / "part-1.safetensors").unlink()
    checkpoint = open_checkpoint(sharded)
    for ask in (checkpoint.shapes, checkpoint.fingerprint):
        with pytest.raises(CorruptFile, match=r"part-1\.safetensors is missing"):
            ask()


@pytest.mark.parametrize("weight_map", [None, {}, {"a": 3}, {"a": "../model.safetensors"}])
def test_an_index_must_name_files_beside_it(sharded, weight_map):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CorruptFile, match="weight_map"):
        open_checkpoint(sharded)


def test_every_spelling_of_a_folder_opens_the_same_model(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder.parent)
    Path("org").mkdir()
    for link in ("org/name", "demo-diffusion"):
        Path(link).symlink_to(folder)
    names = [folder, f"{folder}/", folder / "model.safetensors", f"~/{folder.name}", "org/name", "demo-diffusion"]
    assert {open_checkpoint(name).folders for name in names} == {(folder,)}
    assert len({open_checkpoint(name).fingerprint() for name in names}) == 1


def test_configs_need_no_weights(folder):
    (folder / "model.safetensors").unlink()
    (folder / "generation_config.json").unlink()
    checkpoint = open_checkpoint(folder, weights=False)
    assert checkpoint.config == json.loads((FIXTURE / "config.json").read_text())
    assert (checkpoint.generation_config, checkpoint.diffusion_config) == ({}, None)


@pytest.mark.parametrize(
    ("name", "matters"), [("model.safetensors", True), ("config.json", True), ("samples.json", False)]
)
def test_the_fingerprint_follows_the_files_that_matter(folder, name, matters):
    before = open_checkpoint(folder).fingerprint()
    os.utime(folder / name, ns=(1, 1))
    assert (open_checkpoint(folder).fingerprint() != before) == matters


@pytest.mark.parametrize(
    "name", ["./absent", "/absent/model", "a/b/c", "absent", "~nobody-at-all/x", "x" * 300, Path("a/b")]
)
def test_a_path_that_does_not_exist(name):
    with pytest.raises(ModelNotFound, match="does not exist"):
        open_checkpoint(name)


@pytest.mark.parametrize("name", ["", None, 3])
def test_a_name_must_be_text(name):
    with pytest.raises(InvalidOption, match="does not name a model"):
        open_checkpoint(name)


def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(ModelNotFound, match=r"no config\.json"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("pytorch_model.bin", "pickle"), ("model-q4.gguf", "GGUF")])
def test_a_folder_with_other_weights(folder, name, cause):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(UnsupportedModel, match=cause):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "data", "error", "cause"),
    [
        ("sha256-0a1b", b"GGUF\x03\0\0\0" + bytes(16), UnsupportedModel, "GGUF"),
        ("model.pt", b"anything", UnsupportedModel, "pickle"),
        ("model.gguf", b"<!doctype html>", CorruptFile, "web page"),
        ("notes.txt", b"hello", CorruptFile, "not a model file"),
    ],
)
def test_a_file_that_is_not_safetensors(tmp_path, name, data, error, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(error, match=cause):
        open_checkpoint(tmp_path / name)


def test_a_quant_suffix_is_refused():
    with pytest.raises(UnsupportedModel, match="GGUF"):
        open_checkpoint("org/name:Q4_K_M")


def test_the_title_has_a_links_name_and_its_targets(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (link := folder.with_name("link-bd3lm")).symlink_to(folder)
    assert {open_checkpoint(name).title for name in (folder, ".", "model.safetensors")} == {"мой model"}
    assert open_checkpoint(f"{link}/").title == "link-bd3lm мой model"
