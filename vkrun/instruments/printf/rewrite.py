"""The rewrite that makes each printf and each failed assertion append a record to the log."""

from typing import NamedTuple

from vkrun.instruments.builder import SCRATCH_WORD, Instrumenter
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import BuiltIn, Op
from vkrun.spirv.interface import Scalar
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.messages import FAIL
from vkrun.spirv.module import Instruction, Module
from vkrun.spirv.words import Word

COUNT_WORD = 1  # The number of words that were appended. It goes on past the end of the log.
FAILED_WORD = 2  # A failed assertion leaves the number of its site here, even if the log is full.
FIRST_RECORD_WORD = 3


class PrintSite(NamedTuple):
    """One printf or assertion in the code."""

    instruction: int
    line: int | None
    format: str
    arguments: list[tuple[Scalar, int]]  # The type of each, at least 32 bits wide, and its lanes.


def with_logged_messages(kernel: KernelModule, log_words: int) -> tuple[Module, list[PrintSite]]:
    """Return a module that writes its messages to the log, and the sites of those messages.

    A record is the number of its site from 1 on, the invocation's x, y and z, and the arguments.
    """
    code, analysis, sites = Instrumenter(kernel), kernel.analysis, list[PrintSite]()
    reached = {each.result for each in analysis.usage(kernel.entry.function).instructions()}
    instructions, code.code, line = code.code, [], None
    for each in instructions:
        line = each.line if each.opcode == Op.Line else line
        if each.opcode != Op.ExtInst or each.set not in kernel.message_sets:
            code.code.append(each)
        elif each.result in reached:
            text, *values = each.arguments
            format_ = code.module.define(text, Op.String).string
            types = [_argument_type(analysis, value) for value in values]
            sites.append(PrintSite(each.instruction, line, format_, types))
            _append_record(code, each, len(sites), log_words - FIRST_RECORD_WORD)
    code.imports = [each for each in code.imports if each.result not in kernel.message_sets]
    if not any(each.name.startswith("NonSemantic.") for each in code.imports):
        # Kompute cannot enable this extension.
        code.extensions = [x for x in code.extensions if x.name != "SPV_KHR_non_semantic_info"]
    return code.finish(), sites


def _append_record(code: Instrumenter, message: Instruction, site: int, room: int) -> None:
    if message.instruction == FAIL:
        code.log_atomically(Op.AtomicUMax, FAILED_WORD, site)
    words: list[Word] = [code.word(site), *code.built_in(BuiltIn.GlobalInvocationId)]
    for value in message.arguments[1:]:
        words += code.words_of(value, code.module.type_of(value))
    # Once the log is full the count stands still, so that it cannot wrap around.
    is_full = code.log_atomically(Op.AtomicIAdd, COUNT_WORD, 0) > room
    start = code.log_atomically(Op.AtomicIAdd, COUNT_WORD, is_full.choose(0, len(words)))
    overflows = start > room - len(words)
    for position, word in enumerate(words, FIRST_RECORD_WORD):
        code.write_log(overflows.choose(SCRATCH_WORD, start + position), word)


def _argument_type(analysis: Analysis, value: int) -> tuple[Scalar, int]:
    declared = analysis.module.type_of(value)
    is_vector = declared.opcode == Op.TypeVector
    scalar = analysis.layouts.scalar(declared.component_type if is_vector else declared.result)
    kind = "u" if scalar.name == "bool" else scalar.name[0].replace("b", "f")
    size = max(scalar.size, 4)
    return Scalar(f"{kind}{8 * size}", size), declared.component_count if is_vector else 1
