"""What a family's config says about a model, in family-neutral terms."""

from dataclasses import dataclass
from typing import Any, Literal

Order = Literal["confidence", "entropy", "margin", "random"]


@dataclass(frozen=True)
class DiffusionRules:
    """How the authors of a masked-diffusion model sample from it. Such a model has full attention."""

    mask_token: int
    shifted: bool
    """Output row i-1 predicts position i."""
    block: int | None = 32
    """Blocks are counted from the prompt's end. None: the whole canvas is one block."""
    order: Order = "confidence"
    schedule: Literal["even", "timesteps"] = "even"
    """How a fixed number of steps shares out the masks: evenly (LLaDA), or by falling time (Dream)."""
    tempered: bool = False
    """Confidence is taken after temperature and filters (Dream), not from the raw logits (LLaDA)."""
    default_max_tokens: int = 256
    tail: int | None = None
    """Masks past a window that the model needs to see. None: all, because they tell it how long to answer."""


@dataclass(frozen=True)
class ModelSpec:
    """A pre-norm transformer with RMSNorm, SwiGLU and half-split RoPE."""

    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    vocab: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    """Radians per position for each pair of dimensions, with any scaling applied."""
    max_context: int
    stop_tokens: tuple[int, ...]
    qkv_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False
    windows: tuple[int, ...] = ()
    """For each layer, how many positions a row sees, itself included; 0 is all. Empty: no layer slides."""
    diffusion: DiffusionRules | None = None

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor under its neutral name, in order of use. Matrices are (outputs, inputs)."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm": (self.width,),
            "q": (queries, self.width),
            "k": (keys, self.width),
            "v": (keys, self.width),
        }
        if self.qkv_bias:
            layer |= {"q_bias": (queries,), "k_bias": (keys,), "v_bias": (keys,)}
        if self.qk_norm:
            layer |= {"q_norm": (self.head_dim,), "k_norm": (self.head_dim,)}
        layer |= {
            "o": (self.width, queries),
            "ffn_norm": (self.width,),
            "gate": (self.ffn_width, self.width),
            "up": (self.ffn_width, self.width),
            "down": (self.width, self.ffn_width),
        }
        shapes: dict[str, tuple[int, ...]] = {"embed": (self.vocab, self.width)}
        for index in range(self.layers):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes["norm"] = (self.width,)
        if not self.tied_head:
            shapes["head"] = (self.vocab, self.width)
        return shapes

    @property
    def parameters(self) -> int:
        return sum(shape[0] * (shape[1] if len(shape) > 1 else 1) for shape in self.tensor_shapes().values())

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelSpec":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
        rules = fields.pop("diffusion", None)
        return cls(**fields, diffusion=DiffusionRules(**rules) if rules else None)
