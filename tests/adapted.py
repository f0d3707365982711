"""The tiny Llama as a diffusion model, with a float64 oracle for it."""

import json
import shutil

from float64_model import Float64Model
from support import FIXTURES

MASK, BLOCK = 284, 8


def adapted_llama(folder, **diffusion):
    """Its RoPE scaling is dropped, which the oracle does not know. Without keys it stays left to right."""
    shutil.copytree(FIXTURES / "llama", folder, ignore=shutil.ignore_patterns("*.gguf"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": None}))
    if diffusion:
        usual = {"format_version": 1, "mask_token_id": MASK, "block_size": BLOCK, "shift_logits": True}
        (folder / "diffusion_config.json").write_text(json.dumps(usual | diffusion))
    return Float64Model(folder)
