"""Breaking correct kernels in the module itself: the sanitizer must notice every time."""

import pytest

from tests import support
from tests.instruments.sanitizer.helpers import case_of
from tests.instruments.sanitizer.kernels import BUGS, CORRECT
from vkrun.api.cases import prepare_case
from vkrun.cases import casefile
from vkrun.devtools.check.checked_case import CheckedCase
from vkrun.spirv.analysis.accesses import located
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op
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


def mutants(program, name):
    """Each barrier removed; and the first store to workgroup memory shifted, and dropped."""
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
    if barriers and stores and name not in HARMLESS_STORES:
        yield "shifted index", changed(stores[0].instruction, shift)
        yield "dropped store", changed(stores[0].instruction, drop)


def assert_all_found(device, case, name, record_property):
    ready, engine = prepare_case(case, device), device.engine
    kernel = ready.steps[0].kernel
    is_mlir = hasattr(kernel, "runner")
    [original] = kernel.runner.kernels.programs.values() if is_mlir else [kernel.program]
    found = {}
    for title, mutant in mutants(original, name):

        def swap(sequence, proceed, mutant=mutant):
            [use] = sequence.uses
            return proceed(sequence._replace(uses=(use._replace(program=mutant),)))

        engine.queue.intercept(swap)
        run = CheckedCase(ready, engine)
        run.run()
        engine.queue.stop_intercepting(swap)
        found[title] = {each.kind for each in run.findings} - {"mismatch", "unwritten", "invalid"}
    record_property("mutants", len(found))
    assert found and [title for title, kinds in found.items() if not kinds] == []


@pytest.mark.parametrize("name", WITH_BARRIERS.values())
def test_the_examples(device, name, record_property):
    assert_all_found(device, case_of(*EXAMPLES[name]), name, record_property)


@pytest.mark.parametrize("name", GALLERY)
def test_the_gallery(device, name, record_property):
    support.tool("mlir-opt-22")
    case = casefile.read_cases(support.SHADERS / f"{name}.vkrun.toml")[0]
    assert_all_found(device, case, name, record_property)
