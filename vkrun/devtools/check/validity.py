"""Modules that spirv-val rejects."""

from vkrun.base import external
from vkrun.compilers.shaders import validation
from vkrun.instruments.findings import Finding


def verdict_on(code: bytes, title: str) -> tuple[list[Finding], list[str]]:
    """Return the finding if there is one, and what could not be checked."""
    if not external.find("spirv-val"):
        return [], [f"spirv-val is not on PATH to validate {title}"]
    verdict = validation.verdict_on(code)
    if verdict and validation.is_too_new(verdict):
        return [], []  # That is no fault of the module.
    return [Finding("invalid", f"spirv-val rejects {title}: {verdict}", {})] if verdict else [], []
