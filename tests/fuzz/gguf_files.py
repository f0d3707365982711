"""GGUF files for tests, written by the gguf library."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType


def write_gguf(path, metadata, tensors, *, alignment=None, **options):
    """A tensor is an array, or (bytes, type). A value is a Python one, or (value, type)."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        writer.add_key_value(key, *(value if isinstance(value, tuple) else (value, GGUFValueType.get_type(value))))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, shape, seed=0):
    """Random bytes that cover every code, in blocks whose weights are finite and of a size that float16 holds."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // weights
    rng, blocks = np.random.default_rng(seed), np.empty((0, size), np.uint8)
    while len(blocks) < count:
        drawn = rng.integers(0, 256, (4 * count + 64, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(drawn, kind)).max(axis=1)
        blocks = np.concatenate([blocks, drawn[(largest > 0.1) & (largest < 2000)]])
    return blocks[:count].reshape(*shape[:-1], -1), kind


def tiny_model(name="llama", *, width=32, experts=0, biases=False):
    """The metadata and tensors of a model with one layer and one head."""
    sizes = {
        "block_count": 1,
        "context_length": 4096,
        "embedding_length": width,
        "feed_forward_length": 32,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 50000.0,
    }
    shapes = {"token_embd": (40, width), "output_norm": (width,)}
    layer = {"attn_norm": (width,), "ffn_norm": (width,)}
    layer |= {f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
    network = {"gate": (32, width), "up": (32, width), "down": (width, 32)}
    if experts:
        sizes |= {"expert_count": experts, "expert_used_count": 2, "expert_feed_forward_length": 32}
        layer |= {f"ffn_{part}_exps": (experts, *shape) for part, shape in network.items()}
        layer["ffn_gate_inp"] = (experts, width)
    else:
        layer |= {f"ffn_{part}": shape for part, shape in network.items()}
    if name in ("qwen3", "llada-moe"):
        layer |= {"attn_q_norm": (width,), "attn_k_norm": (width,)}
    shapes = {f"{key}.weight": shape for key, shape in (shapes | {f"blk.0.{k}": v for k, v in layer.items()}).items()}
    if biases:
        shapes |= {f"blk.0.attn_{part}.bias": (width,) for part in "qkv"}
    rng = np.random.default_rng(0)
    tensors = {key: rng.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    metadata = {"general.architecture": name, "tokenizer.ggml.eos_token_id": 3, "tokenizer.ggml.mask_token_id": 4}
    return metadata | {f"{name}.{key}": value for key, value in sizes.items()}, tensors


def small_files(folder):
    """Valid files, small enough to mutate, that between them reach every architecture and every kind of block."""
    kinds = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.IQ4_NL]
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 1024}
    paths = []
    for name, options, keys in [
        ("llama", {"experts": 2}, {"attention.sliding_window": 64, "attention.key_length": 32}),
        ("smollm3", {}, {"rope.scale_linear": 2.0, "rope.dimension_count": 32}),
        ("qwen2", {"biases": True}, yarn | {"rope.scaling.yarn_beta_fast": 16.0}),
        ("qwen3", {}, {"attention.head_count_kv": 1, "pooling_type": 0}),
        ("llada", {}, {"attention.causal": False}),
        ("llada-moe", {"experts": 2}, {}),
        ("dream", {"biases": True}, {}),
    ]:
        metadata, tensors = tiny_model(name, **options)
        metadata |= {f"{name}.{key}": value for key, value in keys.items()}
        metadata |= {"tokenizer.ggml.tokens": ["a", "é"], "tokenizer.ggml.scores": [0.5, 1.5]}
        for index, (key, tensor) in enumerate(tensors.items()):
            if tensor.ndim > 1:
                tensors[key] = random_blocks(kinds[index % len(kinds)], tensor.shape)
        tensors["rope_freqs.weight"] = np.full(16, 2, np.float32)
        paths.append(write_gguf(folder / f"{name}.gguf", metadata, tensors))
    others = [Type.BF16, Type.F16, Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_XS, Type.IQ2_XS]
    blocks = {kind.name: random_blocks(kind, (2, 256)) for kind in others}
    return [*paths, write_gguf(folder / "blocks.gguf", {}, blocks, alignment=8)]
