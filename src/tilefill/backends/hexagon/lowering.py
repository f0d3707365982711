"""A stage, at one bucket's shapes, as an ONNX model that the NPU can run whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from tilefill.backends.hexagon.buckets import Bucket
from tilefill.backends.hexagon.ports import RESIDUAL_SCALE, inputs_of, outputs_of, port_shapes
from tilefill.backends.hexagon.stages import Stage
from tilefill.backends.hexagon.weights import to_blocks, to_halves
from tilefill.graph.ops import Attention, Gated, Project
from tilefill.graph.spec import ModelSpec
from tilefill.tiles.layout import Tensor

_CONTRIB = "com.microsoft"


def lower_stage(spec: ModelSpec, stage: Stage, bucket: Bucket, tensors: Mapping[str, Tensor]) -> bytes:
    return _Lowering(spec, stage, bucket, tensors).model()


class _Lowering:
    """Values are known by their names in the model."""

    def __init__(self, spec: ModelSpec, stage: Stage, bucket: Bucket, tensors: Mapping[str, Tensor]) -> None:
        self._spec, self._stage, self._bucket, self._tensors = spec, stage, bucket, tensors
        self._shapes = port_shapes(spec, bucket)
        # The provider names a graph after its values' names, and the graphs in one binary must differ.
        self._prefix = f"s{stage.number}_r{bucket.rows}_c{bucket.context}"
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
        self._model = helper.make_model(helper.make_graph([], "stage", [], []), opset_imports=opsets, ir_version=11)
        self._graph = self._model.graph

    def model(self) -> bytes:
        stage, buffers, results = self._stage, {"residual": ["residual"]}, {}
        if stage.attends:
            buffers[stage.attends.output] = [self._attend()]
        for op in stage.body:
            products = self._products(op, *buffers[op.input])
            if isinstance(op, Gated):
                buffers[op.output] = [self._gated(*products)]
            elif op.accumulate:
                buffers[op.output] = [self._node("Add", *buffers[op.output], *products)]
                results["new_residual"] = buffers[op.output][0]
            else:
                buffers[op.output] = products
        if stage.prepares:
            results |= self._prepare(stage.prepares, *buffers[stage.prepares.input])
        for port in outputs_of(stage):
            self._reshape(results[port], self._shapes[port], output=port)
        for ports, names in ((self._graph.input, inputs_of(stage)), (self._graph.output, outputs_of(stage))):
            ports.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT16, self._shapes[name]) for name in names)
        model: bytes = self._model.SerializeToString()
        return model

    def _products(self, op: Project | Gated, x: str) -> list[str]:
        x = self._norm(x, op.norm, RESIDUAL_SCALE)
        products = [self._product(x, name) for name in op.matrices]
        if isinstance(op, Project) and op.biases:
            return [self._node("Add", y, self._halves(bias)) for y, bias in zip(products, op.biases, strict=True)]
        return products

    def _product(self, x: str, name: str) -> str:
        tensor = self._tensors[name]
        if not tensor.format.is_integer:
            return self._node("MatMul", x, self._halves(name))
        (outputs, inputs), (codes, scales, bits, size) = tensor.shape, to_blocks(tensor)
        weights = self._constant(codes, name), self._constant(scales.ravel(), f"{name}.scales")
        return self._node("MatMulNBits", x, *weights, domain=_CONTRIB, K=inputs, N=outputs, bits=bits, block_size=size)

    def _gated(self, gate: str, up: str) -> str:
        """The residual's scale enters before the product, which is where outliers are born."""
        activated = self._node("Mul", gate, self._node("Sigmoid", gate))
        return self._node("Mul", activated, self._times(up, RESIDUAL_SCALE))

    def _prepare(self, op: Attention, queries: str, keys: str, values: str) -> dict[str, str]:
        queries, keys = self._heads(queries, op.query_norm), self._heads(keys, op.key_norm)
        queries = self._node("Mul", queries, "query_gain")
        if op.rotates:
            queries, keys = self._rotate(queries), self._rotate(keys)
        return {"new_queries": queries, "new_keys": keys, "new_values": values}

    def _heads(self, x: str, norm: str | None) -> str:
        """The norm is given three axes: with four, the library silently returns zeros for some rows."""
        dim = self._spec.head_dim
        normed = self._norm(self._reshape(x, (1, -1, dim)), norm)
        return self._reshape(normed, (1, self._bucket.rows, -1, dim))

    def _rotate(self, x: str) -> str:
        pairs = len(self._spec.rope_frequencies)
        widths = [width for width in (pairs, pairs, self._spec.head_dim - 2 * pairs) if width]
        first, second, *still = parts = [f"{x}_{part}" for part in range(len(widths))]
        self._graph.node.append(helper.make_node("Split", [x, self._integers(widths)], parts, f"{x}_split", axis=3))
        partners = self._node("Concat", second, first, *still, axis=3)
        return self._node("Add", self._node("Mul", x, "cos"), self._node("Mul", partners, "sin"))

    def _attend(self) -> str:
        """The query heads that share a KV head are stacked as rows, so keys and values are not repeated."""
        spec, (rows, context) = self._spec, self._bucket
        stacked = (1, spec.kv_heads, spec.heads // spec.kv_heads * rows, -1)
        queries = self._reshape(self._node("Transpose", "queries", perm=(0, 2, 1, 3)), stacked)
        scores = self._node("MatMul", queries, self._node("Transpose", "keys", perm=(0, 2, 3, 1)))
        masked = self._node("Add", self._reshape(scores, (1, spec.heads, rows, context)), "mask")
        weights = self._reshape(self._node("Softmax", masked, axis=3), stacked)
        mixed = self._node("MatMul", weights, self._node("Transpose", "values", perm=(0, 2, 1, 3)))
        by_row = self._node("Transpose", self._reshape(mixed, (1, spec.heads, rows, -1)), perm=(0, 2, 1, 3))
        return self._times(self._reshape(by_row, (1, rows, -1)), RESIDUAL_SCALE)

    def _norm(self, x: str, name: str | None, scale: float = 1.0) -> str:
        """Of a value that is carried times `scale`."""
        if name is None:
            return x
        return self._node("RMSNormalization", x, self._halves(name), axis=-1, epsilon=self._spec.norm_eps * scale**2)

    def _times(self, x: str, factor: float) -> str:
        return self._node("Mul", x, self._constant(np.array([factor], np.float16)))

    def _reshape(self, x: str, shape: Sequence[int], output: str = "") -> str:
        return self._node("Reshape", x, self._integers(shape), output=output)

    def _halves(self, name: str) -> str:
        return self._constant(to_halves(self._tensors[name]), name)

    def _integers(self, values: Sequence[int]) -> str:
        return self._constant(np.array(values, np.int64))

    def _constant(self, array: NDArray[Any], name: str = "") -> str:
        """Buckets share the weights that have the same name."""
        name = name or f"{self._prefix}_constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _node(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{self._prefix}_{kind}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, inputs, [output], f"{output}_node", **attributes))
        return output
