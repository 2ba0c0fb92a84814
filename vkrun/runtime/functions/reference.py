"""A reference program, as a callable. Each call runs it in a process of its own."""

import contextlib
import itertools
import mmap
import os
import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkrun.backends import host
from vkrun.base.errors import InputError, UndefinedResultError, UnsupportedError, printable, quoted
from vkrun.base.integers import round_up
from vkrun.base.overlaps import group_overlaps
from vkrun.executable.programs import ReferenceProgram
from vkrun.executable.sizes import Variable, argument, dimension
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.arguments.spans import DeviceArray, as_spans
from vkrun.runtime.device.buffer import Buffer, whole_storage
from vkrun.runtime.functions.mlir_function import MlirFunction, Runner
from vkrun.runtime.functions.signature import CallingConvention
from vkrun.runtime.kernels.launchable import Grid
from vkrun.runtime.launch import checks
from vkrun.spirv.interface import Scalar, scalar_bytes
from vkrun.spirv.packing import pack_scalar

assert sys.platform == "linux"  # `api.loader` refuses any other system first.

DEFAULT_SUBGROUP_SIZE = 32
_Bytes = NDArray[np.uint8]
_FAULTS: dict[int, str] = {
    signal.SIGSEGV: "it reached outside its memory",
    signal.SIGBUS: "it reached outside its memory",
    signal.SIGFPE: "it divided an integer by zero, or a division overflowed",
}


class _MemoryBlock(NamedTuple):
    """Memory that the program gets in one piece. Each input and each result is a slot in one."""

    data: _Bytes  # The caller's own memory.
    argument: int  # One of the arguments in it. All that need converting are alike.
    offsets: dict[int, int]  # By slot.


class Reference(MlirFunction):
    """An MLIR kernel or function on the CPU. It is called as the one on a device is."""

    def __init__(self, program: ReferenceProgram, subgroup_size: int | None) -> None:
        super().__init__(_ProcessRunner(program, subgroup_size))
        self.uses_subgroups = program.uses_subgroups

    def __repr__(self) -> str:
        return f"<vkrun reference of {quoted(self.name)}>"


class _ProcessRunner(Runner):
    """Runs each call of a reference program in a new process, on a copy of the arguments."""

    def __init__(self, program: ReferenceProgram, subgroup_size: int | None) -> None:
        self.name, self.reads_yz, self._program = program.name, program.reads_yz, program
        self.local_size = (
            checks.as_triple(program.local_size, "size") if program.local_size else None
        )
        self.convention = CallingConvention(
            program.name,
            program.signature,
            program.written,
            range(len(program.signature.arguments)),
        )
        self._subgroup_size = subgroup_size or program.subgroup_size or DEFAULT_SUBGROUP_SIZE
        self._state = np.zeros(program.state_bytes, np.uint8)
        self._inputs = self.convention.input_count
        # The argument of each slot.
        self._slots = [*range(self._inputs), *(each.argument for each in program.signature.results)]
        with (
            _explained("store the program"),
            open(os.memfd_create("vkrun-reference"), "wb") as file,
        ):
            file.write(program.code)
            file.flush()
            # A file that is open for writing cannot be run.
            self._file = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def dynamic_sizes(self, inputs: tuple[object, ...]) -> dict[int, list[int]]:
        """Return the results' sizes from a trial run, since nothing else tells them."""
        convention = self.convention
        rooms = [
            np.zeros(
                convention.result_shape(x, itertools.repeat(0)), convention.types[x.argument].dtype
            )
            for x in convention.results
            if not x.is_in_place
        ]
        return self._execute((*inputs, *rooms), (0, 0, 0), is_trial=True)

    def run(self, arguments: tuple[object, ...], grid: Grid | None, threads: Grid | None) -> None:
        grid = grid.numpy().view("u4").tolist() if isinstance(grid, Buffer) else grid
        groups = (0, 0, 0)
        if self.local_size:
            title = f"kernel {quoted(self.name)}"
            groups = checks.chosen_grid(title, grid, threads, self.local_size)
        self._execute(arguments, groups, is_trial=False)

    def _execute(
        self, arguments: Sequence[object], grid: Sequence[int], is_trial: bool
    ) -> dict[int, list[int]]:
        """Run the program, and return the dynamic sizes of its results, by their arguments."""
        variables = self.convention.variables(arguments)
        # Each is copied whole, since views of one buffer may overlap.
        wholes = {x.span.storage: whole_storage(x) for x in arguments if isinstance(x, Buffer)}
        copies = {storage: whole.numpy() for storage, whole in wholes.items()}
        values = [
            self._on_host(number, _view_in(copies, x) if isinstance(x, Buffer) else x, variables)
            for number, x in enumerate(arguments)
        ]
        with as_spans(values, self.convention.parameters, self.convention.labels) as spans:
            sizes, changes = self._evaluate(self._pieces(spans), grid, variables)
            if is_trial:
                return sizes
            for result in self.convention.results:
                shape = self.convention.result_shape(result, sizes[result.argument])
                if sizes[result.argument]:
                    self.convention.check_room(result, shape, variables)
            for data, after in changes:  # Only now, so that a failure leaves every argument alone.
                data[:] = after
        for buffer, value, parameter in zip(
            arguments, values, self.convention.parameters, strict=True
        ):
            if isinstance(buffer, Buffer) and parameter.written:
                buffer.write(value)
        return sizes

    def _on_host(self, number: int, value: object, variables: dict[Variable, Any]) -> object:
        declared, what = self.convention.arguments[number], self.convention.labels[number]
        if isinstance(value, DeviceArray):
            raise InputError(f"{what} is on a device, and the reference cannot read it")
        if declared.is_tensor and isinstance(value, np.ndarray):  # A result may overlap it.
            return value if self.convention.parameters[number].written else value.copy()
        if declared.shape is not None:
            return value
        element = {"index": "i32", "i1": "i8"}.get(declared.element, declared.element)
        return pack_scalar(
            Scalar(element, scalar_bytes(element)), variables[argument(number)], what
        )

    def _pieces(self, spans: Sequence[Span]) -> list[_MemoryBlock]:
        """Return a call's pieces of memory. Memrefs keep their overlaps; tensors are copied."""
        program, pieces = self._program, []
        for span, label in zip(spans, self.convention.labels, strict=True):
            if span.size and not span.start:
                raise InputError(f"{label} of {quoted(self.name)} is a null pointer")
        for number in self._slots[self._inputs :]:
            if spans[number].read_only:
                raise self._read_only(number)
        apart = [n for n in range(self._inputs) if program.signature.arguments[n].is_tensor]
        shared = [slot for slot in range(len(self._slots)) if slot not in apart]
        for slot in apart:
            pieces.append(
                _MemoryBlock(_bytes_at(spans[slot].start, spans[slot].size).copy(), slot, {slot: 0})
            )
        for group in group_overlaps([spans[self._slots[n]] for n in shared], [True] * len(shared)):
            offsets = {shared[member]: offset for member, offset in group.members}
            numbers = [self._slots[slot] for slot in offsets]
            if len({self._conversion(number) for number in numbers}) > 1:
                labels = " and ".join(self.convention.labels[number] for number in numbers)
                raise InputError(f"{labels} overlap, but the CPU lays their types out differently")
            data = _bytes_at(group.start, group.size)
            data.flags.writeable = not all(spans[number].read_only for number in numbers)
            pieces.append(_MemoryBlock(data, numbers[0], offsets))
        return pieces

    def _read_only(self, number: int) -> InputError:
        what = f"{self.convention.labels[number]} is read-only, but {quoted(self.name)} writes it"
        return InputError(f"{what}: pass a writable array")

    def _conversion(self, number: int) -> tuple[bool, int, int] | None:
        """Return how an argument's layout differs on the CPU, or None if it does not.

        There an index has 64 bits, and a vector is padded to a power of two of lanes. The result
        has whether it holds indices, the lanes of its vectors, and the bytes of each scalar.
        """
        element = self.convention.arguments[number].element
        lanes = self._program.lanes[number]
        if element != "index" and lanes.bit_count() == 1:
            return None
        return element == "index", lanes, 4 if element == "index" else scalar_bytes(element)

    def _widened(self, piece: _MemoryBlock) -> _Bytes:
        number, data = piece.argument, piece.data
        if (conversion := self._conversion(number)) is None:
            elements = {self.convention.arguments[self._slots[x]].element for x in piece.offsets}
            # Any byte but 0 is true, where LLVM would read only its lowest bit.
            return np.minimum(data, 1) if elements == {"i1"} else data
        is_index, lanes, item = conversion
        rows = data.view(f"i{item}").astype("i8" if is_index else f"i{item}").reshape(-1, lanes)
        padding = (1 << (lanes - 1).bit_length()) - lanes
        return np.pad(rows, [(0, 0), (0, padding)]).reshape(-1).view(np.uint8)

    def _narrowed(self, number: int, data: _Bytes) -> _Bytes:
        if (conversion := self._conversion(number)) is None:
            return data
        is_index, lanes, item = conversion
        rows = data.view("i8" if is_index else f"i{item}").reshape(
            -1, 1 << (lanes - 1).bit_length()
        )[:, :lanes]
        narrow = rows.astype(f"i{item}")
        if (misfits := rows[narrow != rows]).size:
            what = f"{quoted(self.name)} stores the index {misfits[0]:,} in"
            raise InputError(f"{what} {self.convention.labels[number]}, where an index has 32 bits")
        return narrow.reshape(-1).view(np.uint8)

    def _evaluate(
        self, pieces: list[_MemoryBlock], grid: Sequence[int], variables: dict[Variable, Any]
    ) -> tuple[dict[int, list[int]], list[tuple[_Bytes, _Bytes]]]:
        """Return the results' dynamic sizes, and each piece that has changed with its new bytes.

        Each piece ends where an unreadable page starts, so that reaching past it is caught.
        """
        contents = [self._widened(piece) for piece in pieces]
        shapes = [self._sizes(number, variables) for number in self._slots]
        end = round_up(8 * (4 + sum(1 + len(shape) for shape in shapes)), mmap.PAGESIZE)
        guards, starts, offsets = [end], [], {}
        for piece, content in zip(pieces, contents, strict=True):
            guards.append(guards[-1] + mmap.PAGESIZE + round_up(content.size, mmap.PAGESIZE))
            starts.append(guards[-1] - content.size)
            for slot, offset in piece.offsets.items():
                offsets[slot] = starts[-1] + offset * content.size // (piece.data.size or 1)
        table = [*grid, *(x for slot, shape in enumerate(shapes) for x in (offsets[slot], *shape))]
        state = guards[-1] + mmap.PAGESIZE
        with _explained("pass the arguments"), open(os.memfd_create("vkrun-arena"), "r+b") as file:
            file.truncate(state + self._state.size)
            arena = np.memmap(file, np.uint8, "r+")
            arena[: 8 * len(table) + 8] = np.array([*table, state], np.int64).view(np.uint8)
            arena[state:] = self._state
            for start, content in zip(starts, contents, strict=True):
                arena[start : start + content.size] = content
            self._start(file.fileno(), guards)
        changed = [(self._state, arena[state:])]
        for piece, start, content in zip(pieces, starts, contents, strict=True):
            if not np.array_equal(after := arena[start : start + content.size], content):
                if not piece.data.flags.writeable:
                    raise self._read_only(piece.argument)
                changed.append((piece.data, self._narrowed(piece.argument, after)))
        numbers, sizes = iter(arena[24 : 8 * len(table)].view(np.int64).tolist()), {}
        for number, shape in zip(self._slots, shapes, strict=True):
            _, *found = itertools.islice(numbers, 1 + len(shape))
            declared = self.convention.arguments[number].shape or ()
            sizes[number] = [x for x, size in zip(found, declared, strict=False) if size is None]
        return sizes, changed

    def _sizes(self, number: int, variables: dict[Variable, Any]) -> list[int]:
        """Return a size for each dimension of the type. The program reads the dynamic ones."""
        return [
            variables.get(dimension(number, axis), 0) for axis in range(self._program.ranks[number])
        ]

    def _start(self, arena: int, guards: list[int]) -> None:
        command = [f"/proc/self/fd/{self._file}", *map(str, [self._subgroup_size, *guards])]
        result = subprocess.run(command, stdin=arena, pass_fds=[self._file], capture_output=True)
        if result.returncode == -signal.SIGINT:
            raise KeyboardInterrupt
        if result.returncode == -signal.SIGKILL:
            raise UnsupportedError(
                f"the reference of {quoted(self.name)} was killed: it may be out of memory"
            )
        if result.returncode:
            said = _reworded(result.stdout.decode(errors="replace"))
            cause = said or _FAULTS.get(-result.returncode, f"status {result.returncode}")
            raise UndefinedResultError(
                f"{quoted(self.name)} has no defined result: {printable(cause)}"
            )


def _view_in(copies: dict[Any, _Bytes], buffer: Buffer) -> NDArray[Any]:
    data = copies[buffer.span.storage][buffer.span.start :][: buffer.nbytes]
    return np.ndarray(buffer.shape, buffer.dtype, data)


def _bytes_at(address: int, size: int) -> _Bytes:
    return np.frombuffer(host.ffi.buffer(host.pointer_to(address), size), np.uint8)


def _reworded(output: str) -> str:
    """Return on one line what MLIR's own checks print on three: a heading, a fault, a place."""
    output = re.sub(r'loc\("(.*)":(\d+):\d+\)', r"\1:\2", output)
    lines = [line.removeprefix("^ ") for line in output.splitlines() if line]
    return ", ".join(
        line.replace("Location: ", "at ") for line in lines if not line.startswith("ERROR: ")
    )


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnsupportedError(f"the reference cannot {action}: {error.strerror}") from None
