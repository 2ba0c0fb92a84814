"""ONNX files, through torch-mlir's importer."""

import contextlib
import functools
import importlib.util
import io
import os
from typing import Any

from vkrun.base import cache, files
from vkrun.base.errors import InputError
from vkrun.compilers.cache_entries import Entry
from vkrun.compilers.importers import torch_dialect
from vkrun.compilers.weights import MOST_BYTES

_OPSET = 17  # torch-mlir lacks the older forms of many ops.


def text_of(path: files.Path) -> bytes:
    """Return a model as linalg on tensors, with its weights."""
    with files.open_binary(path, MOST_BYTES) as file:
        data = file.read()
    more = torch_dialect.find_tool, functools.partial(_origin_of, "onnx")
    entry = Entry("onnx", cache.digest(data), more_tools=more)
    if (text := entry.fetch()) is not None:
        return text
    try:
        module, is_whole = _imported(path, data)
    except ModuleNotFoundError as error:
        raise torch_dialect.missing(error.name, "onnx") from None
    except Exception as error:  # Neither library has a common class for its errors.
        cause = torch_dialect.cause_of(error)
        raise InputError(f"{files.shown(path)} cannot be imported as ONNX: {cause}") from None
    text = torch_dialect.to_linalg(module, torch_dialect.FROM_ONNX, files.shown(path))
    if is_whole:
        entry.store(text)
    return text


def _origin_of(package: str) -> str | None:
    found = importlib.util.find_spec(package)
    return found.origin if found else None


def _imported(path: files.Path, data: bytes) -> tuple[bytes, bool]:
    """Return a model as bytecode of the torch dialect, and whether it is all in one file."""
    import onnx
    from torch_mlir import ir
    from torch_mlir.dialects import torch
    from torch_mlir.extras import onnx_importer

    from vkrun.compilers.importers.onnx_faults import faults_in

    model = onnx.load_model_from_string(data)
    if not model.graph.output:
        raise ValueError("it has no graph with outputs")
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if versions and versions[0] < _OPSET:
        with contextlib.suppress(RuntimeError):  # The old form may do.
            model = onnx.version_converter.convert_version(model, _OPSET)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for fault in faults_in(model):
        raise ValueError(f"it has {fault}, to which torch-mlir gives wrong results")
    size_alone = model.ByteSize()
    onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    is_whole = b"location" not in data or model.ByteSize() == size_alone
    context = ir.Context()
    torch.register_dialect(context)
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context=context).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    with context:
        _describe(module.regions[0].blocks[0].operations[0], info.main_graph)
    module.write_bytecode(bytecode := io.BytesIO())
    return bytecode.getvalue(), is_whole


def _describe(function: Any, graph: Any) -> None:
    """Note on the function what lowering would lose: the names of its inputs, and the signs."""
    import onnx
    from torch_mlir import ir

    from vkrun.compilers.mlir.analysis.signature import NAMES, UNSIGNED

    values = [*graph.input_map.values(), *graph.output_map.values()]
    types = (onnx.TensorProto.DataType.Name(x.type.tensor_type.elem_type) for x in values)
    function.attributes[UNSIGNED] = ir.DenseI8ArrayAttr.get([x.startswith("UINT") for x in types])
    function.attributes[NAMES] = ir.ArrayAttr.get([*map(ir.StringAttr.get, graph.input_map)])
    function.attributes["sym_name"] = ir.StringAttr.get("main")
