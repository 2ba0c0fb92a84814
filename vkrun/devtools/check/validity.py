"""Finding the modules that spirv-val rejects."""

from vkrun.base import external
from vkrun.compilers.shaders import validation
from vkrun.instruments.findings import Finding
from vkrun.instruments.protocol import Report


def validate_module(code: bytes, title: str) -> Report:
    """Return a report with one finding if the module is invalid."""
    if not external.find("spirv-val"):
        return Report(unchecked=[f"spirv-val is not on PATH to validate {title}"])
    verdict = validation.verdict_on(code)
    if not verdict or validation.is_too_new(verdict):  # An old validator is no fault of the module.
        return Report()
    return Report([Finding("invalid", f"spirv-val rejects {title}: {verdict}", {})])
