"""Full-size models against their published totals, configs and indexes."""

import json
import shutil
from pathlib import Path

import pytest

from tilefill.checkpoint.source import open_checkpoint
from tilefill.errors import ModelNotFound
from tilefill.families import describe
from tilefill.families.registry import FAMILIES
from tilefill.families.shapes import SHAPES, shape_spec

REAL_CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "configs"
PARAMETERS = {
    "llada-8b": 8_015_581_184,
    "dream-7b": 7_615_616_512,
    "llama-2-7b": 6_738_415_616,
    "llama-3-8b": 8_030_261_248,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3.2-3b": 3_212_749_824,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
}


def test_parameter_counts():
    assert {name: shape_spec(name).parameters for name in SHAPES} == PARAMETERS


def test_an_unknown_shape_lists_the_known():
    with pytest.raises(ModelNotFound, match=r"shape:gpt-2.*llada-8b.*qwen3-4b"):
        shape_spec("gpt-2")


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="the real configs are not beside this checkout")
@pytest.mark.parametrize(
    ("shape", "model", "stops"),
    [("llada-8b", "LLaDA-8B-Instruct", (126081, 126348)), ("dream-7b", "Dream-v0-Instruct-7B", (151643, 151645))],
)
def test_real_configs_match_their_indexes(tmp_path, shape, model, stops):
    shutil.copy(REAL_CONFIGS / f"{model}.json", tmp_path / "config.json")
    shutil.copy(REAL_CONFIGS / f"{model}.generation_config.json", tmp_path / "generation_config.json")
    index = json.loads((REAL_CONFIGS / f"{model}.model.safetensors.index.json").read_text())
    spec = describe(open_checkpoint(tmp_path, weights=False))
    assert spec == shape_spec(shape)
    assert spec.stop_tokens == stops
    assert set(map(FAMILIES[spec.family].tensor_name, spec.tensor_shapes())) == set(index["weight_map"])
    assert 2 * spec.parameters == index["metadata"]["total_size"]
