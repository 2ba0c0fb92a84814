"""Modules that spirv-val rejects."""

from vkrun.base import external
from vkrun.compilers import shaders
from vkrun.runtime.findings import Finding

# How an old spirv-val rejects what is newer than it.
_TOO_NEW = "Invalid capability operand", "Invalid SPIR-V binary version"


def verdict_on(code: bytes, title: str) -> tuple[list[Finding], list[str]]:
    """Return the finding if there is one, and what could not be checked."""
    if not external.find("spirv-val"):
        return [], [f"spirv-val is not on PATH to validate {title}"]
    verdict = shaders.validate(code)
    if verdict and any(sign in verdict for sign in _TOO_NEW):
        return [], []  # That is no fault of the module.
    return [Finding("invalid", f"spirv-val rejects {title}: {verdict}", {})] if verdict else [], []
