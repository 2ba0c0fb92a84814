"""The forms of ONNX's ops that torch-mlir lowers to other results, and that vkrun so refuses."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx


class _OnnxValue(NamedTuple):
    """What shape inference knows of an input or an output."""

    type: str = ""  # Such as "UINT8".
    shape: tuple[int, ...] = ()  # An unknown size is 0.


class _OnnxNode(NamedTuple):
    """One op of a graph."""

    attributes: Mapping[str, Any]
    inputs: list[_OnnxValue | None]  # None for an optional one that is left out.
    output: _OnnxValue
    version: int  # The opset in which this form of the op came.

    def input(self, position: int) -> _OnnxValue | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def has_type(self, position: int, prefix: str) -> bool:
        return (self.input(position) or _OnnxValue()).type.startswith(prefix)

    def shape_of(self, position: int) -> tuple[int, ...]:
        return (self.input(position) or _OnnxValue()).shape


def _saturates(node: _OnnxNode) -> bool:
    return node.output.type.startswith("FLOAT8") and bool(node.attributes.get("saturate", 1))


def _is_weighted_mean(node: _OnnxNode) -> bool:
    return bool(node.input(2)) and node.attributes.get("reduction", b"mean") == b"mean"


_FAULTS: dict[str, tuple[str, Callable[[_OnnxNode], object]]] = {
    "AveragePool": (
        "with dilations, ceil_mode and count_include_pad",
        lambda x: (
            max(x.attributes.get("dilations", [1])) > 1
            and all(x.attributes.get(name) for name in ("ceil_mode", "count_include_pad"))
        ),
    ),
    **dict.fromkeys(
        ["Cast", "CastLike", "QuantizeLinear"],
        ("to a float of 8 bits, with saturation", _saturates),
    ),
    "DequantizeLinear": (
        "of uint8 with a zero point for each channel",
        lambda x: x.has_type(0, "UINT8") and x.shape_of(2) not in ((), (1,)),
    ),
    "Gemm": ("with alpha and no C", lambda x: x.attributes.get("alpha", 1) != 1 and not x.input(2)),
    "GridSample": ("in the mode nearest", lambda x: x.attributes.get("mode") == b"nearest"),
    "HammingWindow": ("in its forms after opset 17", lambda x: x.version > 17),
    "LRN": ("of float16", lambda x: x.has_type(0, "FLOAT16")),
    "LSTM": ("with peepholes", lambda x: x.input(7)),
    "QLinearMatMul": ("of batches", lambda x: len(x.output.shape) > 2),
    "ScatterElements": (
        "as a mean of integers",
        lambda x: x.attributes.get("reduction") == b"mean" and "INT" in x.output.type,
    ),
    "SoftmaxCrossEntropyLoss": ("as a mean with weights", _is_weighted_mean),
    "SpaceToDepth": ("in the mode CRD", lambda x: x.attributes.get("mode") == b"CRD"),
}


def faults_in(model: Any) -> Iterator[str]:
    """Yield the op and the form of each such node, in a model whose shapes have been inferred."""
    opset = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), 1)
    for graph in model.graph, *model.functions:
        yield from _faults_in_graph(graph, {}, opset)


def _faults_in_graph(graph: Any, outer: Mapping[str, _OnnxValue], opset: int) -> Iterator[str]:
    values, type_name = {**outer}, onnx.TensorProto.DataType.Name
    if isinstance(graph, onnx.GraphProto):
        for each in (*graph.input, *graph.value_info, *graph.output):
            tensor = each.type.tensor_type
            shape = tuple(size.dim_value for size in tensor.shape.dim)
            values[each.name] = _OnnxValue(type_name(tensor.elem_type), shape)
        values |= {
            x.name: _OnnxValue(type_name(x.data_type), (*x.dims,)) for x in graph.initializer
        }
    for node in graph.node:
        for inner in (each.g for each in node.attribute if each.HasField("g")):
            yield from _faults_in_graph(inner, values, opset)
        if node.op_type in _FAULTS and node.domain in ("", "ai.onnx"):
            form, applies = _FAULTS[node.op_type]
            given = (each for each in node.attribute if not each.ref_attr_name)
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in given}
            inputs = [values.get(name, _OnnxValue()) if name else None for name in node.input]
            version = onnx.defs.get_schema(node.op_type, opset).since_version
            if applies(
                _OnnxNode(attributes, inputs, values.get(node.output[0], _OnnxValue()), version)
            ):
                yield f"{node.op_type} {form}"
