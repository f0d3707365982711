"""A plain float64 forward pass over a Qwen3- or Ministral-style checkpoint. It shares nothing with tilefill."""

import json

import ml_dtypes  # noqa: F401 - lets NumPy read BF16
import numpy as np
from safetensors.numpy import load_file


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


class Float64Model:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.rope = self.config.get("rope_parameters") or {"rope_theta": self.config["rope_theta"]}
        self.weights = {
            name.removeprefix("model.").removeprefix("encoder.").removesuffix(".weight"): values.astype(np.float64)
            for name, values in load_file(folder / "model.safetensors").items()
        }

    def logits(self, tokens, sees, positions=None):
        """`sees[i, j]` says whether row i attends to row j."""
        positions = np.arange(len(tokens)) if positions is None else positions
        x = self.weights["embed_tokens"][tokens]
        for layer in range(self.config["num_hidden_layers"]):
            at = f"layers.{layer}."
            x = x + self._attention(self._norm(x, at + "input_layernorm"), at + "self_attn.", sees, positions)
            inputs = self._norm(x, at + "post_attention_layernorm")
            gate, up = (inputs @ self.weights[f"{at}mlp.{name}_proj"].T for name in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ self.weights[at + "mlp.down_proj"].T
        head = "embed_tokens" if self.config["tie_word_embeddings"] else "diffusion_head"
        return self._norm(x, "norm") @ self.weights[head].T

    def _norm(self, x, name):
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.config["rms_norm_eps"]) * self.weights[name]

    def _attention(self, x, at, sees, positions):
        size = self.config["head_dim"]
        q, k, v = ((x @ self.weights[f"{at}{name}_proj"].T).reshape(len(x), -1, size).swapaxes(0, 1) for name in "qkv")
        if at + "q_norm" in self.weights:
            q, k = self._norm(q, at + "q_norm"), self._norm(k, at + "k_norm")
        turns = np.exp(1j * positions[:, None] * self._frequencies(size // 2))
        q, k = ((each[..., : size // 2] + 1j * each[..., size // 2 :]) * turns for each in (q, k))
        if growth := self.rope.get("llama_4_scaling_beta"):
            q *= 1 + growth * np.log(1 + positions[:, None] // self.rope["original_max_position_embeddings"])
        k, v = (each.repeat(len(q) // len(k), axis=0) for each in (k, v))
        scores = (q @ k.conj().swapaxes(1, 2)).real / np.sqrt(size)
        attended = softmax(np.where(sees, scores, -np.inf)) @ v
        return attended.swapaxes(0, 1).reshape(len(x), -1) @ self.weights[at + "o_proj"].T

    def _frequencies(self, pairs):
        theta = self.rope["rope_theta"]
        frequencies = theta ** (-np.arange(pairs) / pairs)
        if self.rope.get("rope_type") != "yarn":
            return frequencies
        turning_once = pairs * np.log(self.rope["original_max_position_embeddings"] / (2 * np.pi)) / np.log(theta)
        ramp = max(np.floor(turning_once - pairs * np.log(32) / np.log(theta)), 0), np.ceil(turning_once)
        return frequencies * np.interp(np.arange(pairs), ramp, (1, 1 / self.rope["factor"]))
