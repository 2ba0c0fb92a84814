"""Kernels that are SPIR-V already: `spirv.module`, and the objects of a `gpu.binary`."""

import re

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from vkrun.base.errors import InputError, quoted
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.source import Source
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.origin import with_generator_of
from vkrun.spirv.parsing import parse

LOWERED = "spirv.module", "gpu.binary"
_OBJECT = re.compile(r'"(\\03\\02#\\07(?:\\.|[^"\\])*)"')  # A string that starts as SPIR-V does.
_ESCAPE = re.compile(r"\\([0-9A-F]{2}|.)")
_FINISH = "spirv.module(spirv-lower-abi-attrs,spirv-update-vce)"
_ANY_TARGET = "#spirv.target_env<#spirv.vce<v1.3, [Shader], []>, #spirv.resource_limits<>>"
Kernels = dict[tuple[str, str], bytes]  # By the name of the module, and of the entry point.


def find(source: Source) -> Kernels:
    """Return each such kernel of a file, as a module that has only its own entry point."""
    found = ir.find(source.module, *LOWERED)
    texts = [_finished_text(source, op) for op in found if op.regions]
    serialised, codes = iter(source.tools.translate(texts) if texts else ()), {}
    for number, op in enumerate(found):
        parent = op.parent_op()
        named = parent if parent and ir.name_of(parent) == "gpu.module" else op
        # MLIR's conversion puts this prefix in front of the name of the gpu.module.
        name = ir.get(named, "sym_name", str(number)).removeprefix("__spv__")
        codes[name] = next(serialised) if op.regions else _object_of(op)
    return {
        (name, entry.name): _with_one_entry(code, entry.entry_point)
        for name, code in codes.items()
        for entry in parse(code).find(Op.EntryPoint)
    }


def choose(kernels: Kernels, entry: str | None, file: str) -> tuple[str, bytes]:
    found = [(name, code) for (_, name), code in kernels.items() if entry in (None, name)]
    names = ", ".join(quoted(name) for _, name in kernels)
    if not found:
        raise InputError(f"{file} has no entry point {quoted(str(entry))}; it has {names}")
    if found[1:]:
        raise InputError(f"{file} has the entry points {names}: choose one with --entry")
    return found[0]


def _object_of(binary: Operation) -> bytes:
    for found in filter(None, map(_OBJECT.search, ir.get(binary, "objects"))):
        text = _ESCAPE.sub(lambda x: chr(int(x[1], 16)) if x[1][1:] else x[1], found[1])
        return text.encode("latin-1")
    raise ir.refusal(binary, "none of its objects is SPIR-V")


def _finished_text(source: Source, original: Operation) -> str:
    """Return a `spirv.module` as text, with its ABI lowered and its version deduced if need be."""
    op = original.clone()
    has_abi = any(ir.get(each, "spirv.entry_point_abi") is not None for each in op.walk())
    if has_abi or ir.get(op, "vce_triple") is None:
        holder: Operation | None = original
        while holder and "spirv.target_env" not in holder.attributes:
            holder = holder.parent_op()
        target = holder.attributes["spirv.target_env"] if holder else ir.attribute(_ANY_TARGET)
        op.attributes["spirv.target_env"] = target
        [op] = ir.children_of(source.run_mlir_opt(ir.to_text(ModuleOp([op])), [_FINISH]))
    return ir.to_text(op)


def _with_one_entry(code: bytes, function: int) -> bytes:
    builder = ModuleBuilder(parse(code))
    builder.keep_entry_point(function)
    return with_generator_of(code, builder.finish().to_bytes())
