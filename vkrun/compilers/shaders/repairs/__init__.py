"""Repairs of the SPIR-V that Slang makes."""

from vkrun.compilers.shaders import library
from vkrun.compilers.shaders.repairs.arithmetic import repair_integer_arithmetic
from vkrun.compilers.shaders.repairs.byte_buffers import mark_aliased_views, store_bools_as_words
from vkrun.compilers.shaders.repairs.counters import add_counters
from vkrun.compilers.shaders.repairs.matrices import (
    store_integer_matrices_as_arrays,
    transpose_arrays,
)
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Module


def repair_slang(module: Module) -> Module:
    """Return the module with what Slang gets wrong in any language put right."""
    if module.functions:
        for repair in (
            _without_library_lines,
            repair_integer_arithmetic,
            store_integer_matrices_as_arrays,
            transpose_arrays,
            store_bools_as_words,
            mark_aliased_views,
            add_counters,
        ):
            module = repair(module)
    return module


def _without_library_lines(module: Module) -> Module:
    """Drop the lines of vkrun's library, so that its code counts as the line that calls it."""
    names = {x.result for x in module.find(Op.String) if library.MODULE in x.string}
    kept = (x for x in module.instructions if not (x.opcode == Op.Line and x.file in names))
    return Module(module.version_word, module.bound, kept)
