"""Which layers see only a sliding window of positions."""

from collections.abc import Sequence

from tilefill.families.config import MAX_POSITIONS, Config

_FULL, _SLIDING = "full_attention", "sliding_attention"


def layer_windows(config: Config, enabled: bool, usually_sliding: Sequence[bool]) -> tuple[int, ...]:
    """`usually_sliding` is the family's rule for each layer, which `layer_types` overrides."""
    kinds = config.get("layer_types", [_SLIDING if enabled and slides else _FULL for slides in usually_sliding])
    if not isinstance(kinds, list) or len(kinds) != len(usually_sliding):
        raise config.invalid("layer_types", f"a list of {len(usually_sliding)} layers")
    if any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise config.unsupported("layer_types", f"use a model with only {_FULL} and {_SLIDING} layers")
    if _SLIDING not in kinds:
        return ()
    if not enabled:
        raise config.invalid("layer_types", f"all {_FULL} while sliding_window is unset or use_sliding_window is off")
    window = config.integer("sliding_window", most=MAX_POSITIONS)
    return tuple(window if kind == _SLIDING else 0 for kind in kinds)
