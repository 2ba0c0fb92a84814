"""What else an MLIR file may compile to: plain SPIR-V, a host program, or code for the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.executable.function import Executable, Signature


class SpirvModule(NamedTuple):
    """A kernel whose source was in the SPIR-V dialect already. It runs as any shader does."""

    code: bytes


class HostProgram(NamedTuple):
    """A program with `@main`, which `mlir-runner` runs and which makes its own launches."""

    text: str  # In the LLVM dialect. It holds each of its `HostCall`s, encoded.
    result_type: str  # That of `@main`, such as "void".
    modules: Sequence[bytes] = ()  # Those of all its calls.
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


class HostCall(NamedTuple):
    """One op that a host program gives to the device."""

    executable: Executable
    fallback: str | None  # If the host can run the op too, how a warning names it.
    waits: bool  # Whether the program expects the op to have finished when the call returns.
    subgroup_size: int | None  # The size that the user has asked for.


class ReferenceProgram(NamedTuple):
    """A function or a kernel as a program for the CPU. It takes its arguments in an arena."""

    name: str
    signature: Signature  # Only running the program tells the sizes of its results.
    code: bytes
    written: Sequence[int]  # The arguments that it may change.
    ranks: Sequence[int]  # For each argument, how many dimensions its type has.
    lanes: Sequence[int]  # For each argument, the length of its vectors, or 1 if it has none.
    local_size: Sequence[int] | None  # None unless the caller gives a grid.
    reads_yz: bool
    uses_subgroups: bool
    subgroup_size: int | None  # The size that the source asks for.
    state_bytes: int = 0  # The room that its mutable globals take between calls.


Compiled = Executable | SpirvModule | HostProgram  # What a file becomes for a device.


def modules_of(compiled: Compiled) -> Sequence[bytes]:
    """Return the SPIR-V of each kernel."""
    return [compiled.code] if isinstance(compiled, SpirvModule) else compiled.modules
