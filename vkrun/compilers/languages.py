"""What language a kernel is in."""

from vkrun.base import files
from vkrun.base.errors import InputError, quoted

# Each version of Vulkan, with the latest SPIR-V that it takes.
TARGET_ENVS = {f"vulkan1.{n}": f"1.{minor}" for n, minor in enumerate([0, 3, 5, 6, 6])}
LANGUAGES = "mlir", "glsl", "hlsl", "slang", "spvasm"
_BY_SUFFIX = {".comp": "glsl", ".mlirbc": "mlir", **{f".{name}": name for name in LANGUAGES}}
_FOREIGN = {"wgsl": "WGSL", "metal": "Metal", "cl": "OpenCL C", "cu": "CUDA"}
_FOREIGN |= {"msl": "Metal", "opencl": "OpenCL C", "cuda": "CUDA"}
_OTHER_STAGES = "vert", "frag", "geom", "tesc", "tese", "mesh", "task", "rgen"


def inline(name: str, data: bytes, language: str) -> files.Inline:
    """Return a path for source that is in no file. SPIR-V is known by its first word."""
    _refuse_foreign(name, language)
    if language not in LANGUAGES:
        raise InputError(f"{quoted(str(language))} is not one of: {', '.join(LANGUAGES)}")
    is_binary = data[:4] in (b"\x03\x02\x23\x07", b"\x07\x23\x02\x03")
    return files.Inline.of(name, data, ".spv" if is_binary else f".{language}")


def is_mlir(path: files.Path) -> bool:
    """Return whether a file is compiled as MLIR, which an ONNX model first becomes."""
    return files.suffix_of(path) in (".mlir", ".mlirbc", ".onnx")


def is_model(path: files.Path) -> bool:
    return files.suffix_of(path) == ".vkrun"


def has_functions(path: files.Path) -> bool:
    """Return whether a file holds MLIR's functions, as source or compiled, and not one shader."""
    return is_mlir(path) or is_model(path)


def language_of(path: files.Path) -> str | None:
    """Return the language of a kernel by its suffix, or None for binary SPIR-V."""
    suffix, shown = files.suffix_of(path), files.shown(path)
    _refuse_foreign(shown, suffix[1:])
    if suffix == ".toml":
        raise InputError(f"{shown} is a case file: give the kernel that it names")
    if suffix[1:] in _OTHER_STAGES:
        raise InputError(f"{shown} is a {suffix[1:]} shader, not a compute kernel")
    return _BY_SUFFIX.get(suffix)


def _refuse_foreign(shown: str, language: str) -> None:
    if name := _FOREIGN.get(str(language).lower()):
        raise InputError(f"{shown} is {name}, which vkrun does not compile: give it Vulkan SPIR-V")
