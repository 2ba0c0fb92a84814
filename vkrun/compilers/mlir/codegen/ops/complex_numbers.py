"""What is left of the `complex` dialect once MLIR has made its arithmetic real: pairs of floats."""

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core.vector import Vector
from vkrun.compilers.mlir.codegen.ops import arithmetic


@pattern("complex.create")
def create(c: Converter, op: Operation, real: Vector, imaginary: Vector) -> Vector:
    return real.with_lanes([real.lane, imaginary.lane])


@pattern("complex.re", "complex.im")
def part(c: Converter, op: Operation, number: Vector) -> Vector:
    return number[int(ir.name_of(op) == "complex.im")]


@pattern("complex.constant")
def constant(c: Converter, op: Operation) -> Vector:
    return arithmetic.literal(c, ir.get(op, "value"), ir.element_of(op.results[0].type))
