import json
import math
import shutil

from safetensors import safe_open
from support import FIXTURES

LLAMA = FIXTURES / "llama"


def test_info_needs_only_the_config(cli, tmp_path):
    shutil.copy(LLAMA / "config.json", tmp_path)
    with safe_open(LLAMA / "model.safetensors", "np") as weights:
        names = weights.keys()
        parameters = sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    fields = json.loads(cli("info", tmp_path, "--json", "--quant", "f32", "-c", 128).out)
    assert (fields["family"], fields["decoding"], fields["context"]) == ("llama", "left-to-right", 128)
    assert (fields["parameters"], fields["weight_bytes"]) == (parameters, 4 * parameters)
    assert fields["kv_bytes"] == 128 * 2 * 2 * 2 * 64 * 2  # positions, K and V, layers, heads, head size, f16
    assert "diffusion" in cli("info", FIXTURES / "dream").out


def test_a_saved_profile_can_be_used(cli, tmp_path):
    assert cli("info", LLAMA, "--save-profile", tmp_path / "costs.json").status == 0
    assert cli("run", LLAMA, "-p", "hi", "-n", 1, "--cost-profile", tmp_path / "costs.json").status == 0


def test_devices_reports_the_chosen_kernel(cli, monkeypatch):
    monkeypatch.setenv("TILEFILL_KERNEL", "portable")
    fields = json.loads(cli("devices", "--json").out)
    assert fields["kernel"] == "portable" and {"cpu", "reference"} <= set(fields["backends"])
    assert "portable (chosen)" in cli("devices").out
