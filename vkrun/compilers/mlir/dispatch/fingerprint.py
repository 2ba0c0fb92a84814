"""Recognising regions that make the same kernel, as the layers of a model do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base import cache
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group
from vkrun.compilers.mlir.dispatch.roots import BufferRoot, Root, Roots, from_roots
from vkrun.compilers.mlir.ir import memrefs
from vkrun.executable.sizes import Size, Variable, variable

_MAY_FAIL = "cf.assert", "memref.subview"  # The kernel has their lines in messages.
FIRST_LINE = variable("first_line")  # The parameter by which equal regions report their own lines.


class KernelFingerprint(NamedTuple):
    """The identity of a group's code, and the inputs in which equal groups may differ."""

    digest: str  # It is the same in every process, wherever in its function the group stands.
    # Those that the group uses, in an order that equal groups share. Their sizes are parameters.
    roots: Roots
    parameters: Mapping[Variable, Size]  # The value that each has for this group.
    first_line: int  # That of its first op that may fail, or 0. The others count from there.


def fingerprint_of_groups(groups: Sequence[Group], roots: Roots) -> KernelFingerprint:
    """Return the fingerprint of the groups' ops, and of the ops between them and the roots."""
    hasher = _Hasher(roots)
    for group in groups:
        reread = fusion.overwritten_after_reading(group)
        for nest, shared in group:
            hasher.add_inputs_of(nest.op)
            hasher.add_op(nest.op)
            outputs = [(fusion.is_private(group, x.base), x.base in reread) for x in nest.outputs]
            hasher.facts += shared, outputs
        hasher.facts.append("end of group")
    return hasher.finish()


def fingerprint_of_loop(loop: Operation, roots: Roots) -> KernelFingerprint:
    """Return the same for an `scf.parallel`."""
    hasher = _Hasher(roots)
    hasher.add_inputs_of(loop)
    hasher.add_op(loop)
    return hasher.finish()


class _Hasher:
    """Lists all that a kernel's code depends on, with values numbered as they first appear."""

    def __init__(self, roots: Roots) -> None:
        self.facts: list[object] = []
        self.used_roots: dict[SSAValue, Root] = {}
        self.parameters: dict[Size, Variable] = {}
        self._roots = roots
        self._numbers: dict[SSAValue, int] = {}
        self._first_line = 0

    def finish(self) -> KernelFingerprint:
        digest = cache.digest(ascii(self.facts).encode()).hex()[:32]
        parameters = {name: size for size, name in self.parameters.items()}
        parameters[FIRST_LINE] = self._first_line
        return KernelFingerprint(digest, self.used_roots, parameters, self._first_line)

    def add_inputs_of(self, op: Operation) -> None:
        for value in from_roots(ir.free_values(op), self._roots, self._numbers):
            if value in self._roots:
                self._add_root(value, self._roots[value])
            elif isinstance(value, OpResult):
                self.add_op(value.op)
            else:
                self._define([value])

    def add_op(self, op: Operation) -> None:
        name = ir.name_of(op)
        # Each annotation has its dialect in its name, and changes no code.
        settings = {key: x for key, x in op.attributes.items() if "." not in key} | op.properties
        self.facts += name, [*map(self._numbers.get, op.operands)]
        if name == "func.call" or (name in _MAY_FAIL and not ir.get(op, memrefs.CHECKED)):
            self._first_line = self._first_line or ir.line_of(op)
            # The lines of a callee stay where they are, so its callers must stay too.
            self.facts += (
                ir.line_of(op) - self._first_line,
                self._first_line * (name == "func.call"),
            )
        self.facts += ((key, ir.spelled(x)) for key, x in sorted(settings.items()))
        for region in op.regions:
            for block in region.blocks:
                self._define(block.args)
                for inner in block.ops:
                    self.add_op(inner)
            self.facts.append("end of region")
        self._define(op.results)

    def _add_root(self, value: SSAValue, root: Root) -> None:
        if isinstance(root, BufferRoot):
            root = root._replace(dynamic_sizes=[*map(self._parameter, root.dynamic_sizes)])
            self.facts += "buffer", root.dynamic_sizes, root.is_wide
            for part in root.parts:
                self._add_root(part, self._roots[part])
        else:
            root = root._replace(value=self._parameter(root.value))
            self.facts += "scalar", root.value
        self.used_roots[value] = root
        self._define([value])

    def _parameter(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        return self.parameters.setdefault(size, variable(f"parameter{len(self.parameters)}"))

    def _define(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            self.facts.append(
                (self._numbers.setdefault(value, len(self._numbers)), ir.spelled(value.type))
            )
