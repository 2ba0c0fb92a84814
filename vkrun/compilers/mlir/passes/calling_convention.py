"""Fixing what a call of the entry point passes, before other passes change its ops and types."""

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations, signature
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def mark_destinations(unit: CompilationUnit) -> None:
    """Record on each function which of its arguments a call writes in place."""
    destinations.mark(unit.module)


def read_signature(unit: CompilationUnit) -> None:
    """Set the unit's signature: the entry point's arguments, and one for each other result."""
    function = unit.entry_point()
    trailing = destinations.trailing_arguments(function)
    results = destinations.results_of(function)
    unit.signature = signature.EntrySignature(
        [*signature.names_of(function, unit.source.as_written), *trailing],
        [*ir.get(function, "function_type").inputs, *trailing.values()],
        results,
        signature.unsigned_arguments(function, results),
    )
