"""Where a module comes from: which compiler has made it, and from which files."""

import os
import re

from vkrun.base import files
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Module

_GENERATOR_BYTES = slice(8, 12)  # The header's third word. Its upper half names a tool.
_MLIR_SERIALISER = 22  # In Khronos's registry of generators.
STANDARD_INPUT_NAMES = "0", "stdin", ""  # What glslang calls the kernel that it reads from there.
_MLIR_SOURCE = re.compile(r".*\.mlir(bc)?|<stdin>|<string>", re.IGNORECASE)


def is_from_mlir(module: Module, code: bytes = b"") -> bool:
    """Return whether MLIR has made a module. `code` is what it was parsed from, if that is known.

    MLIR's serialiser signs the header. vkrun's own compiler names its source file instead, and
    unlike the compilers of shading languages, it names no language.
    """
    if int.from_bytes(code[_GENERATOR_BYTES], "little") >> 16 == _MLIR_SERIALISER:
        return True
    names_mlir = any(_MLIR_SOURCE.fullmatch(each.string) for each in module.find(Op.String))
    return names_mlir and not any(module.find(Op.Source))


def with_generator_of(original: bytes, rewritten: bytes) -> bytes:
    """Return a rewritten module, with a header that still names the tool that made the original."""
    code = bytearray(rewritten)
    code[_GENERATOR_BYTES] = original[_GENERATOR_BYTES]
    return bytes(code)


def source_file(name: str, path: files.Path) -> str:
    """Return the file that the source lines of a module call `name`, if it is made from `path`."""
    if name in STANDARD_INPUT_NAMES:
        return os.fspath(path)
    return os.path.normpath(os.path.join(os.path.dirname(path), name))
