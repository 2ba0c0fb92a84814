"""Validating modules, so that a compiler's mistake never reaches a driver."""

import re
from collections.abc import Callable

from vkrun.base import external, files
from vkrun.base.errors import InputError, UnsupportedError
from vkrun.compilers.shaders.workspace import report_of, shown_lines
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Module
from vkrun.spirv.parsing import parse

# How a spirv-val rejects a version, an instruction or an operand that is newer than it.
_UNKNOWN_TO_IT = re.compile(
    r"Invalid (SPIR-V binary version|opcode|extended instruction|[\w ]+ operand: \d+)"
)


def verdict_on(code: bytes) -> str | None:
    """Return what spirv-val has against a module. None if it has nothing, or is not installed."""
    tool = external.find("spirv-val")
    if tool is None:
        return None
    command = [tool, "--target-env", "vulkan1.3", "--scalar-block-layout", "-"]
    result = external.run(command, code)
    if b"Invalid source language" in result.stderr:  # An old one does not know Slang by name.
        result = external.run(command, without_source_text(parse(code)).to_bytes())
    return shown_lines(report_of("spirv-val", result)) if result.returncode else None


def is_too_new(verdict: str) -> bool:
    """Return whether a verdict says only that spirv-val is older than the module."""
    return bool(_UNKNOWN_TO_IT.search(verdict))


def require_valid(
    code: bytes,
    path: files.Path,
    compiler: str,
    validate_again: Callable[[], str | None] | None = None,
) -> None:
    """Refuse an invalid module that a compiler has made.

    `validate_again` asks the validator inside the compiler, which is as new as the compiler. It
    stands in when spirv-val is missing or too old.
    """
    is_installed, verdict = external.find("spirv-val"), verdict_on(code)
    if not is_installed and not validate_again:
        raise UnsupportedError(
            f"spirv-val is not on PATH to validate what {compiler} makes: install it (Debian: "
            "spirv-tools)"
        )
    if not is_installed or (verdict and is_too_new(verdict)):
        verdict = validate_again() if validate_again else None
    if verdict:
        raise InputError(
            f"{compiler} has made an invalid module of {files.shown(path)}, so it is not run. "
            f"Write the construct another way, or use a newer {compiler}:\n{shown_lines(verdict)}"
        )


def without_source_text(module: Module) -> Module:
    """Return the module without the name of its language and the text of its source."""
    kept = (x for x in module.instructions if x.opcode not in (Op.Source, Op.SourceContinued))
    return Module(module.version_word, module.bound, kept)
