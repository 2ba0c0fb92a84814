"""HLSL, through DXC where it is on PATH, and else through Slang.

Both are made to give one language: that of `dxc -enable-16bit-types -fvk-use-dx-layout`.
"""

from vkrun.base import files
from vkrun.base.errors import UnsupportedError
from vkrun.compilers.options import Options
from vkrun.compilers.shaders import slang_process
from vkrun.compilers.shaders.hlsl import dxc

HOW_TO_GET = f"dxc or {slang_process.HOW_TO_GET}"


def find() -> str | None:
    """Return the path of the compiler that HLSL goes through."""
    return dxc.find() or slang_process.find()


def compile_hlsl(path: files.Path, text: str, options: Options) -> bytes:
    """Return a valid module compiled from HLSL, by the first compiler that is installed."""
    if compiler := dxc.find():
        return dxc.compile_with(compiler, path, text, options)
    if compiler := slang_process.find():
        from vkrun.compilers.shaders.hlsl import through_slang

        return through_slang.compile_with(compiler, path, text, options)
    raise UnsupportedError(f"HLSL needs a compiler: {HOW_TO_GET}")
