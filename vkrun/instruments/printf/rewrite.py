"""Making each printf append its place, its invocation and its arguments to the log."""

from typing import NamedTuple

from vkrun.instruments.builder import SCRAP_WORD, Instrumenter
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import BuiltIn, Op
from vkrun.spirv.interface import EntryPoint, Scalar
from vkrun.spirv.messages import FAIL, MESSAGE_SETS, OWN_SET
from vkrun.spirv.module import Instruction, Module
from vkrun.spirv.words import Word

COUNT_WORD = 1  # The count is of words, and goes on past the end of the log.
FAILED_WORD, FIRST_RECORD_WORD = 2, 3  # A failure leaves its site there, even if the log is full.


class PrintSite(NamedTuple):
    """One printf. Each argument has a type, which is at least 32 bits wide, and some lanes."""

    instruction: int
    line: int | None
    format: str
    arguments: list[tuple[Scalar, int]]


def with_printing(
    analysis: Analysis, entry: EntryPoint, log_words: int
) -> tuple[Module, list[PrintSite]]:
    """A record is the number of its site from 1, the invocation's x, y and z, and the arguments."""
    code, module, sites = Instrumenter(analysis, entry), analysis.module, list[PrintSite]()
    sets = {each.result for each in module.find(Op.ExtInstImport) if each.name in MESSAGE_SETS}
    reached = {each.result for each in analysis.usage(entry.function).instructions()}

    line = None

    def visit(instruction: Instruction) -> Instruction:
        nonlocal line
        line = instruction.line if instruction.opcode == Op.Line else line
        if (
            instruction.opcode == Op.ExtInst
            and instruction.set in sets
            and instruction.result in reached
        ):
            text, *values = instruction.arguments
            types = [_argument_type(analysis, value) for value in values]
            format_ = module.define(text, Op.String).string
            sites.append(PrintSite(instruction.instruction, line, format_, types))
            if instruction.instruction == FAIL:
                code.log_atomically(Op.AtomicUMax, FAILED_WORD, len(sites))
            words = [code.word(len(sites)), *code.built_in(BuiltIn.GlobalInvocationId)]
            words += (word for x in values for word in code.words_of(x, module.type_of(x)))
            _append(code, words, log_words - FIRST_RECORD_WORD)
        return instruction

    code.rewrite_code(visit)
    return _without_own_set(code.finish_as(entry.function)), sites


def _without_own_set(module: Module) -> Module:
    """Drop vkrun's own instructions, and the extension for them, which Kompute cannot enable."""
    imports = [*module.find(Op.ExtInstImport)]
    if [each.name for each in imports if each.name.startswith("NonSemantic.")] != [OWN_SET]:
        return module
    [own] = (each for each in imports if each.name == OWN_SET)
    kept = [
        each
        for each in module.instructions
        if each is not own
        and not (each.opcode == Op.ExtInst and each.set == own.result)
        and not (each.opcode == Op.Extension and each.name == "SPV_KHR_non_semantic_info")
    ]
    return Module(module.version_word, module.bound, kept)


def _append(code: Instrumenter, words: list[Word], room: int) -> None:
    # Once the log is full the count stands still, so that it cannot wrap round.
    is_full = code.log_atomically(Op.AtomicIAdd, COUNT_WORD, 0) > room
    start = code.log_atomically(Op.AtomicIAdd, COUNT_WORD, is_full.choose(0, len(words)))
    overflows = start > room - len(words)
    for position, word in enumerate(words, FIRST_RECORD_WORD):
        code.write_log(overflows.choose(SCRAP_WORD, start + position), word)


def _argument_type(analysis: Analysis, value: int) -> tuple[Scalar, int]:
    declared = analysis.module.type_of(value)
    is_vector = declared.opcode == Op.TypeVector
    scalar = analysis.layouts.scalar(declared.component_type if is_vector else declared.result)
    kind = "u" if scalar.name == "bool" else scalar.name[0].replace("b", "f")
    size = max(scalar.size, 4)
    return Scalar(f"{kind}{8 * size}", size), declared.component_count if is_vector else 1
