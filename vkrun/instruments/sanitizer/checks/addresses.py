"""Device addresses that leave the memory which they started in."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import ROW, CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.counters import FailureCounters
from vkrun.instruments.sanitizer.extents import extent_of
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.analysis.constants import signed
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.words import ALL_ONES, Truth, Word

_DERIVING_OPS = CHAINS | {Op.PtrAccessChain, Op.InBoundsPtrAccessChain, Op.CopyObject}
_NOWHERE = ALL_ONES  # The row of an address that is in no buffer.


class _Halves(NamedTuple):
    """An address as two words, since not every device has 64-bit integers."""

    low: Word
    high: Word

    def is_below(self, other: "_Halves") -> Truth:
        return (self.high < other.high) | (self.high.equals(other.high) & (self.low < other.low))

    def offset_from(self, base: "_Halves") -> tuple[Word, Truth]:
        """Emit the distance from `base`, and whether that fits in one word."""
        borrow = (self.low < base.low).choose(1, 0)
        return self.low - base.low, (self.high - base.high - borrow).equals(0)


class AddressCheck(Check):
    """Reports an access that leaves the argument or the Buffer that its pointer came from.

    Such an access is sent to scratch memory. The rows of the Buffers are sorted by address.
    """

    def __init__(self, code: CheckedCode, search_steps: int) -> None:
        self._code, self._search_steps = code, search_steps
        self._counters = FailureCounters[Access](code)

    def at_access(self, visit: VisitedAccess) -> None:
        code, access = self._code, visit.access
        if access.space != "address":
            return
        origin = code.module.define(access.pointer)
        while origin.opcode in _DERIVING_OPS:
            base, *_ = origin.operands
            origin = code.module.define(base)
        address, reach = self._halves(access.pointer), extent_of(code, access).reach(code)
        row, offset, inside = self._find(self._halves(origin.result), address, reach)
        key = access.source, access.writes
        self._counters.add(key, access, visit.is_valid & ~inside, row, offset, *address)
        visit.is_valid &= inside
        visit.row, visit.offset = inside.choose(row, 0), offset
        scratch = code.parameter("scratch low"), code.parameter("scratch high")
        halves = (visit.is_valid.choose(*pair).id for pair in zip(address, scratch, strict=True))
        pair = code.emit(Op.CompositeConstruct, code.declare(Op.TypeVector, code.uint, 2), *halves)
        safe = code.emit(Op.Bitcast, code.module.define(access.pointer).result_type, pair)
        code.current = access.instruction.replace_id(access.pointer, safe)

    def _halves(self, pointer: int) -> _Halves:
        return _Halves(*self._code.words_of(pointer, self._code.module.type_of(pointer)))

    def _find(self, origin: _Halves, address: _Halves, reach: Word) -> tuple[Word, Word, Truth]:
        """Emit the row that holds `origin`, the offset of `address` there, and if that fits."""
        code = self._code
        row, offset, inside = code.word(_NOWHERE), code.word(0), ~code.true
        for candidate, base, is_argument in self._candidates(origin):
            size = code.row_field(candidate, ROW.size)
            start, is_near = origin.offset_from(base)
            # A view is a part of a Buffer, so an argument that holds the origin has the last word.
            is_open = ~inside if is_argument else row.equals(_NOWHERE)
            holds = is_open & is_near & (start < size)
            distance, is_near = address.offset_from(base)
            inside |= holds & is_near & (distance < size) & ~(size - distance < reach)
            row, offset = holds.choose(candidate, row), holds.choose(distance, offset)
        return row, offset, inside

    def _candidates(self, origin: _Halves) -> Iterator[tuple[Word, _Halves, bool]]:
        """Yield each row that may hold `origin`, its address, and whether it is an argument."""
        code = self._code
        for row, pointer in enumerate(code.entry.pointers, code.argument_count):
            pushed = [partial(self._pushed, pointer.binding, half) for half in range(2)]
            low, high = (code.computed_once(("pointer", row, n), x) for n, x in enumerate(pushed))
            yield code.word(row), _Halves(low, high), True
        if self._search_steps:
            found = code.word(code.argument_count + len(code.entry.pointers))
            for step in reversed(range(self._search_steps)):
                further = (found + (1 << step)).at_most(code.parameter("last row"))
                found = origin.is_below(self._base_of(further)).choose(found, further)
            yield found, self._base_of(found), False

    def _base_of(self, row: Word) -> _Halves:
        return _Halves(self._code.row_field(row, ROW.low), self._code.row_field(row, ROW.high))

    def _pushed(self, offset: int, half: int) -> Word:
        """Emit half of a pushed pointer. Only the backend knows where an array will be."""
        code, block = self._code, self._code.entry.push_constants
        variables = code.module.find(Op.Variable)
        pushed = [x.result for x in variables if x.storage_class == StorageClass.PushConstant]
        variable = next((each for each in pushed if each in code.usage.users), 0)
        if not (variable and block):
            return code.word(0)
        number = [member.offset for member in block.members].index(offset)
        kind = code.module.define(code.module.pointee(variable)).member_types[number]
        pointer = code.declare(Op.TypePointer, StorageClass.PushConstant, kind)
        place = code.emit(Op.AccessChain, pointer, variable, code.constant(number))
        return [*code.words_of(code.emit(Op.Load, kind, place), code.module.define(kind))][half]

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        buffers, scratch = dispatch.settings.address_space
        first = len(dispatch.settings.arguments)
        for row, address in zip(dispatch.rows[first:], sorted(buffers), strict=False):
            row[[ROW.high, ROW.low]] = divmod(address, 1 << 32)
        high, low = divmod(scratch, 1 << 32)
        last = len(dispatch.rows) - 1
        dispatch.parameters |= {"last row": last, "scratch high": high, "scratch low": low}

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        for access, failure in self._counters.failures(dispatch, log):
            row, offset, low, high = failure.details
            argument, index, length = None, None, None
            text = f"at the address {high << 32 | low:#x}, whose pointer is in no buffer"
            if row != _NOWHERE:
                argument, what = dispatch.memory[row].label
                item = extent_of(self._code, access).layout.size
                index, length = signed(offset, 32) // item, dispatch.memory[row].size // item
                text = f"of {what}: index {index}, length {length}"
            yield failure.out_of_bounds(
                dispatch, access, text, argument=argument, index=index, length=length
            )
