"""Making each printf append its place, its invocation and its arguments to the log."""

from collections.abc import Iterator
from typing import NamedTuple

from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.interface import Scalar
from vkrun.spirv.module import Instruction
from vkrun.spirv.passes.instrument import SCRAP_WORD, Instrumenter, Probe

PRINTF_SET = "NonSemantic.DebugPrintf"
COUNT_WORD, FIRST_RECORD_WORD = 1, 2  # The count is of words, and goes on past the end of the log.


class PrintSite(NamedTuple):
    """One printf. Each argument has a type, which is at least 32 bits wide, and some lanes."""

    format: str
    arguments: list[tuple[Scalar, int]]


class Printing(Probe):
    """A record is the number of its site from 1, the invocation's x, y and z, and the arguments."""

    def __init__(self, log_words: int) -> None:
        self.sites: list[PrintSite] = []
        self._log_words = log_words

    def at_start(self, code: Instrumenter) -> None:
        imports = code.analysis.module.find(Op.ExtInstImport)
        self._sets = {each.result for each in imports if each.name == PRINTF_SET}

    def at_instruction(self, code: Instrumenter, instruction: Instruction) -> None:
        if instruction.opcode != Op.ExtInst or instruction.set not in self._sets:
            return
        text, *values = instruction.arguments
        self.sites.append(
            site := PrintSite(code.analysis.module.define(text, Op.String).string, [])
        )
        words = [code.constant(len(self.sites)), *code.invocation()]
        for value in values:
            words += _words_of(code, value, site)
        count, room = code.constant(COUNT_WORD), self._log_words - FIRST_RECORD_WORD
        # Once the log is full the count stands still, so that it cannot wrap round.
        so_far = code.log_atomically(Op.AtomicIAdd, count, code.constant(0))
        is_open = code.emit_bool(Op.ULessThanEqual, so_far, code.constant(room))
        size = code.emit_uint(Op.Select, is_open, code.constant(len(words)), code.constant(0))
        start = code.log_atomically(Op.AtomicIAdd, count, size)
        fits = code.emit_bool(Op.ULessThanEqual, start, code.constant(room - len(words)))
        for position, word in enumerate(words, FIRST_RECORD_WORD):
            place = code.emit_uint(Op.IAdd, start, code.constant(position))
            place = code.emit_uint(Op.Select, fits, place, code.constant(SCRAP_WORD))
            code.add(Op.Store, code.log_word(place), word)


def _words_of(code: Instrumenter, value: int, site: PrintSite) -> Iterator[int]:
    type_, lanes = code.analysis.module.type_of(value), [value]
    if type_.opcode == Op.TypeVector:
        count, type_ = type_.component_count, code.analysis.module.define(type_.component_type)
        lanes = [code.emit(Op.CompositeExtract, type_.result, value, n) for n in range(count)]
    scalar = code.analysis.layouts.scalar(type_.result)
    kind = "u" if scalar.name == "bool" else scalar.name[0].replace("b", "f")
    size = max(scalar.size, 4)
    site.arguments.append((Scalar(f"{kind}{8 * size}", size), len(lanes)))
    for lane in lanes:
        if scalar.name == "bool":
            yield code.emit_uint(Op.Select, lane, code.constant(1), code.constant(0))
        elif size == 8:
            pair = code.emit(Op.Bitcast, code.declare(Op.TypeVector, code.uint, 2), lane)
            yield from (code.emit_uint(Op.CompositeExtract, pair, n) for n in range(2))
        elif scalar.size < 4 and kind != "f":
            yield code.emit_uint(Op.SConvert if kind == "i" else Op.UConvert, lane)
        else:
            if scalar.size < 4:
                lane = code.emit(Op.FConvert, code.declare(Op.TypeFloat, 32), lane)
            yield lane if scalar.name == "u32" else code.emit_uint(Op.Bitcast, lane)
