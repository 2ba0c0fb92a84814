"""How a kernel prints a text, or reports a failed assertion.

MLIR's SPIR-V dialect has no instruction for either. So each stores its arguments, and then the
number of its message, to marked variables, and `serialise.py` turns those stores into one
instruction.
"""

from collections.abc import Sequence

from vkrun.compilers.mlir.codegen.core.builder import Builder
from vkrun.compilers.mlir.codegen.core.interface import Interface
from vkrun.compilers.mlir.codegen.core.vector import Vector, index

ARGUMENT_MARK, MESSAGE_MARK = 1 << 30, 1 << 29  # The locations that mark those variables.


def say(
    builder: Builder,
    interface: Interface,
    instruction: int,
    text: str,
    values: Sequence[Vector] = (),
) -> None:
    """Emit one of the instructions of `spirv.messages`."""
    for value in values:
        _store(builder, value, ARGUMENT_MARK)
    _store(builder, index(builder, len(interface.messages)), MESSAGE_MARK)
    interface.messages.append((instruction, text.partition("\0")[0]))


def _store(builder: Builder, value: Vector, mark: int) -> None:
    variable = builder.declare(
        "spirv.Variable",
        f"!spirv.ptr<{value.carrier}, Function>",
        storage_class="#spirv.storage_class<Function>",
        location=f"{mark} : i32",
    )
    builder.emit("spirv.Store", [variable, builder.scalar(value.lane, value.carrier)])
