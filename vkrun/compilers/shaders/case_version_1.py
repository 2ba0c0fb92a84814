"""The types that HLSL and Slang kernels have in case files of version 1.

Such a case names its source, which is compiled anew, but its values were written for other layouts
and member names. So the module is given those that the values assume.
"""

import dataclasses
import re

from vkrun.base import files
from vkrun.base.integers import round_up
from vkrun.compilers.options import Options
from vkrun.compilers.shaders import hlsl, slang
from vkrun.compilers.shaders.hlsl.language import HALF_MACRO
from vkrun.spirv.analysis.constants import Constants
from vkrun.spirv.analysis.wrappers import WRAPPER_PREFIXES
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction, Module, make
from vkrun.spirv.parsing import parse

_VEC4_BYTES = 16


def compile_hlsl(path: files.Path, text: str, options: Options) -> bytes:
    """Compile HLSL with glslang's layouts. `half` has 16 bits only beside another 16-bit type."""
    if not re.search(r"(float|int)16_t", text):
        options = dataclasses.replace(options, defines=(*options.defines, f"{HALF_MACRO}=0"))
    return _with_glslang_layout(hlsl.compile_hlsl(path, text, options))


def compile_slang(path: files.Path, text: str, options: Options) -> bytes:
    """Compile Slang so that the arrays and matrices in blocks are structs with a member `data`.

    Reflection hides those structs by their names, so the names are removed.
    """
    builder = ModuleBuilder(parse(slang.compile_slang(path, text, options)))
    builder.names = [
        x for x in builder.names if x.opcode != Op.Name or not x.name.startswith(WRAPPER_PREFIXES)
    ]
    return builder.finish().to_bytes()


def _with_glslang_layout(code: bytes) -> bytes:
    """Return a module from HLSL whose buffers are laid out as glslang lays them out.

    That is std430, or std140 for constant buffers, except that a vector in a struct needs only the
    alignment of its components.
    """
    module = parse(code)
    builder, layout = ModuleBuilder(module), _GlslangLayout(module)
    for pointer in module.find(Op.TypePointer):
        is_block = module.has(pointer.type, Decoration.Block)
        if is_block or module.has(pointer.type, Decoration.BufferBlock):
            is_std140 = is_block and pointer.storage_class == StorageClass.Uniform
            packs_vectors = pointer.storage_class != StorageClass.PushConstant
            layout.place_members(pointer.type, _VEC4_BYTES if is_std140 else 1, packs_vectors)
    builder.annotations = [*map(layout.updated, builder.annotations)]
    return builder.finish().to_bytes()


class _GlslangLayout:
    """Works out new offsets and strides. No offset shrinks, so one that the source states stays."""

    def __init__(self, module: Module) -> None:
        self._module, self._constants = module, Constants(module)
        self._values: dict[tuple[int, ...], int] = {}  # By target, member if any, and decoration.

    def updated(self, annotation: Instruction) -> Instruction:
        """Return the decoration with its new value, if it has one."""
        *key, old = annotation.operands
        return make(annotation.opcode, *key, self._values.get(tuple(key), old))

    def place_members(self, struct: int, least: int, packs_vectors: bool) -> tuple[int, int]:
        """Lay out a struct, and return its size and its alignment, which is at least `least`.

        The size is the standard one, even where the members lie closer together.
        """
        end, standard_end, widest = 0, 0, least
        members = map(self._module.define, self._module.define(struct).member_types)
        for index, member in enumerate(members):
            size, alignment = self._place(member, least, struct, index)
            offset = round_up(end, alignment)
            if packs_vectors and member.opcode == Op.TypeVector and size <= _VEC4_BYTES:
                offset = round_up(end, size // member.component_count)
                if offset % _VEC4_BYTES + size > _VEC4_BYTES:
                    offset = round_up(offset, _VEC4_BYTES)
            offset = max(offset, self._module.decoration(struct, Decoration.Offset, index) or 0)
            self._values[struct, index, Decoration.Offset] = offset
            end, standard_end = offset + size, round_up(standard_end, alignment) + size
            widest = max(widest, alignment)
        return round_up(max(end, standard_end), widest), widest

    def _place(self, type_: Instruction, least: int, struct: int, index: int) -> tuple[int, int]:
        """Lay out the type of a member, or of its elements, and return its size and alignment."""
        define = self._module.define
        match type_.opcode:
            case Op.TypeStruct:
                return self.place_members(type_.result, least, packs_vectors=True)
            case Op.TypeVector:
                size, count = define(type_.component_type).width // 8, type_.component_count
                return size * count, _vector_alignment(size, count)
            case Op.TypeMatrix:
                column = define(type_.column_type)
                length, count = column.component_count, type_.column_count
                if self._module.has(struct, Decoration.RowMajor, index):
                    length, count = count, length
                size = define(column.component_type).width // 8
                stride = max(_vector_alignment(size, length), least)
                self._values[struct, index, Decoration.MatrixStride] = stride
                return stride * count, stride
            case Op.TypeArray | Op.TypeRuntimeArray:
                size, alignment = self._place(define(type_.element_type), least, struct, index)
                stride = round_up(size, alignment := max(alignment, least))
                self._values[type_.result, Decoration.ArrayStride] = stride
                is_sized = type_.opcode == Op.TypeArray
                return stride * (
                    self._constants.integer(type_.length) if is_sized else 0
                ), alignment
        size = 8 if type_.opcode == Op.TypePointer else type_.width // 8
        return size, size


def _vector_alignment(component_size: int, length: int) -> int:
    return component_size * (2 if length == 2 else 4)
