"""Breaking correct kernels in the module itself: the sanitizer must notice every time."""

from typing import NamedTuple

import pytest

from tests import support
from tests.instruments.sanitizer.helpers import assert_clean, case_of
from tests.instruments.sanitizer.kernels import BUGS, CORRECT, FENCE, HANDOFF, A, Example
from vkrun.api.cases import prepare_case
from vkrun.cases import casefile
from vkrun.devtools.check.checked_case import CheckedCase
from vkrun.spirv.analysis.accesses import located
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Decoration, Op
from vkrun.spirv.generated_grammar import GlslStd450 as Glsl
from vkrun.spirv.module import make

EXAMPLES = {
    **{name: (each, "") for name, each in CORRECT.items()},
    **{name: (bug.example, bug.right) for name, bug in BUGS.items()},
}
WITH_BARRIERS = {
    each.body.replace("HOLE", hole): name
    for name, (each, hole) in EXAMPLES.items()
    if "arrier();" in each.body.replace("HOLE", hole).replace("memoryBarrierBuffer", "")
    and ("s[" in each.body or "memoryBarrierBuffer" in each.body + hole)
}
GALLERY = ["layernorm", "matmul", "prefix_sum", "reduce", "softmax"]
# By their positions among a kernel's barriers, those that order nothing.
# The last barrier of an all_reduce is there for the next round of a loop, and these have no loop.
NOT_NEEDED = {"layernorm": (1, 3), "softmax": (1, 3)}
# Every invocation stores to its one flag, and so do some after the barrier.
HARMLESS_STORES = {"one_value_to_a_shared_flag"}


class Guarded(NamedTuple):
    """A correct kernel in which each min, max, abs, clamp, &, | and first value is needed."""

    body: str
    declarations: str = ""
    needs: int = 0  # A decoration.


SHUFFLES = "#extension GL_KHR_shader_subgroup_shuffle : require"
# `v` runs from -63 to 64.
GUARDED = {
    "quotient": Guarded("o[i] = 100 / (v | 1) + 100 / max(v, 1);"),
    "remainder": Guarded("o[i] = abs(v) % 7 + 9 % max(v, 1);"),
    "shifts": Guarded("o[i] = (1 << (v & 31)) + (v >> clamp(v, 0, 31));"),
    "field": Guarded("o[i] = bitfieldExtract(v, v & 15, clamp(v, 0, 16));"),
    "conversions": Guarded("o[i] = int(uint(max(v * 0.5, 0))) + int(min(exp2(float(v)), 1e9));"),
    "power": Guarded("o[i] = floatBitsToInt(pow(abs(v * 0.1), 2.0) + atan(0.0, max(v, 1)));"),
    "edges": Guarded("o[i] = floatBitsToInt(smoothstep(0.0, max(v, 1), 0.5));"),
    "scale": Guarded("o[i] = floatBitsToInt(ldexp(1.0, min(v * 4, 127)));"),
    "component": Guarded("o[i] = (ivec4(1, 2, 3, 4) * v)[v & 3];"),
    "shuffle": Guarded("o[i] = subgroupShuffle(v, v & 3);", SHUFFLES),
    "first_value": Guarded("int x = 77; if (v > 0) x = v; o[i] = x;"),
    "handoff": Guarded(
        HANDOFF.replace("RELEASE", FENCE).replace("ACQUIRE", FENCE), needs=Decoration.Coherent
    ),
}
GUARDS = Glsl.SMax, Glsl.SMin, Glsl.FMax, Glsl.FMin, Glsl.SAbs, Glsl.FAbs, Glsl.SClamp


def unguarded(program, name):
    """Each guard gives its first operand, and the number 77 is left undefined."""

    def passing(value):
        return lambda builder, each: make(Op.CopyObject, each.result_type, each.result, value)

    def undefined(builder, store):
        kind = builder.module.define(store.object).result_type
        return store.replace(object=builder.emit(Op.Undef, kind))

    usage = program.analysis.usage(program.entry.function)
    for each in usage.instructions() if name in GUARDED else ():
        if each.opcode == Op.ExtInst and each.instruction in GUARDS:
            yield f"guard {each.result}", each, passing(each.arguments[0])
        elif each.opcode in (Op.BitwiseAnd, Op.BitwiseOr):
            yield f"guard {each.result}", each, passing(each.operand_1)
        elif each.opcode == Op.Store and program.analysis.constants.bits(each.object) == 77:
            yield "undefined value", each, undefined


def mutants(program, name):
    """Each barrier or guard removed; the first store to workgroup memory shifted, and dropped."""
    analysis = program.analysis
    usage = analysis.usage(program.entry.function)
    places = [x for function in usage.functions for x in located(analysis, usage, function)]
    barriers = [x.instruction for x in places if x.instruction.opcode == Op.ControlBarrier]
    stores = [a for x in places for a in x.accesses if (a.space, a.kind) == ("workgroup", "write")]

    def changed(target, change):
        builder = ModuleBuilder(analysis.module)
        builder.rewrite_code(lambda each: change(builder, each) if each is target else each)
        return program.rewritten(builder.finish())

    def drop(builder, instruction):
        return make(Op.Nop)

    def shift(builder, store):
        *outer, last = stores[0].path.indices
        moved = builder.emit_uint(Op.IAdd, builder.as_uint(last), builder.constant(1))
        pointer = builder.chain(
            analysis.module.define(store.pointer).result_type, stores[0].path, [*outer, moved]
        )
        return store.replace(pointer=pointer)

    for position, barrier in enumerate(barriers):
        if position not in NOT_NEEDED.get(name, ()):
            yield f"barrier {position}", changed(barrier, drop)
    yield from ((title, changed(each, change)) for title, each, change in unguarded(program, name))
    if name in GUARDED and (needed := GUARDED[name].needs):
        builder = ModuleBuilder(analysis.module)
        builder.annotations = [x for x in builder.annotations if x.decoration != needed]
        yield "dropped decoration", program.rewritten(builder.finish())
    if barriers and stores and name not in HARMLESS_STORES:
        yield "shifted index", changed(stores[0].instruction, shift)
        yield "dropped store", changed(stores[0].instruction, drop)


def guarded_case(name):
    body, declarations, _ = GUARDED[name]
    case = case_of(Example(f"int v = a[i] - 64;\n{body}", A, declarations))
    return case.with_settings(expect=())._replace(allow_unwritten=("1",))


def gallery_case(name):
    support.tool("mlir-opt-22")
    return casefile.read_cases(support.SHADERS / f"{name}.vkrun.toml")[0]


def each_mutant(device, case, name):
    """Yield a title and the prepared case, while its launches run that mutant."""
    ready, queue = prepare_case(case, device), device.engine.queue
    kernel = ready.steps[0].kernel
    is_mlir = hasattr(kernel, "runner")
    [original] = kernel.runner.kernels.programs.values() if is_mlir else [kernel.program]
    for title, mutant in mutants(original, name):

        def swap(sequence, proceed, mutant=mutant):
            [use] = sequence.uses
            return proceed(sequence._replace(uses=(use._replace(program=mutant),)))

        queue.intercept(swap)
        yield title, ready
        queue.stop_intercepting(swap)


def kinds_in(ready, device):
    run = CheckedCase(ready, device.engine)
    run.run()
    return {each.kind for each in run.findings} - {"mismatch", "unwritten", "invalid"}


def assert_all_found(device, case, name):
    found = {title: kinds_in(ready, device) for title, ready in each_mutant(device, case, name)}
    assert found and [title for title, kinds in found.items() if not kinds] == []


@pytest.mark.parametrize("name", WITH_BARRIERS.values())
def test_the_examples(device, name):
    assert_all_found(device, case_of(*EXAMPLES[name]), name)


@pytest.mark.parametrize("name", GUARDED)
def test_the_guards(device, name):
    assert_clean(device, guarded_case(name))
    assert_all_found(device, guarded_case(name), name)


@pytest.mark.parametrize("name", GALLERY)
def test_the_gallery(device, name):
    assert_all_found(device, gallery_case(name), name)
