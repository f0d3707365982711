"""The inputs and outputs of a stage's graph, all FP16. Compiled folders depend on everything here."""

from tilefill.backends.hexagon.buckets import Bucket
from tilefill.backends.hexagon.stages import Stage
from tilefill.graph.spec import ModelSpec, Shapes

RESIDUAL_SCALE = 1 / 16
"""The residual, and all that is added to it, is carried times this, because its outliers pass FP16's 65504."""


def inputs_of(stage: Stage) -> list[str]:
    names = ["residual"]
    if stage.attends:
        names += ["queries", "keys", "values", "mask"]
    if stage.prepares:
        names += ["query_gain", "cos", "sin"] if stage.prepares.rotates else ["query_gain"]
    return names


def outputs_of(stage: Stage) -> list[str]:
    names = ["new_residual"] if stage.attends else []
    return [*names, "new_queries", "new_keys", "new_values"] if stage.prepares else names


def port_shapes(spec: ModelSpec, bucket: Bucket) -> Shapes:
    rows, context = bucket
    return {
        **dict.fromkeys(("residual", "new_residual"), (1, rows, spec.width)),
        **dict.fromkeys(("queries", "new_queries"), (1, rows, spec.heads, spec.head_dim)),
        **dict.fromkeys(("keys", "values"), (1, context, spec.kv_heads, spec.head_dim)),
        **dict.fromkeys(("new_keys", "new_values"), (1, rows, spec.kv_heads, spec.head_dim)),
        **dict.fromkeys(("cos", "sin"), (1, rows, 1, spec.head_dim)),
        "query_gain": (1, rows, 1, 1),
        "mask": (1, 1, rows, context),
    }
