"""Drivers that silently stop loops.

Some versions of lavapipe give each invocation 65,535 iterations for all its loops together. A
kernel finds out whether this one does, since that is surer than a list of versions.
"""

from vkrun.backends import host
from vkrun.errors import KernelWarning
from vkrun.runtime.engine import Engine, Launch
from vkrun.runtime.program import Program
from vkrun.spirv.generated_grammar import Decoration, ExecutionMode, Op, StorageClass
from vkrun.spirv.loops import known_iterations
from vkrun.spirv.module import Module, encode_string

LIMIT = 65_535


def loop_limit(engine: Engine) -> int | None:
    if engine.stops_loops is None:
        words = host.ffi.new("uint32_t[]", [2 * LIMIT, 0])
        probe = Program(_probe())
        engine.execute(
            Launch(probe, ((None, host.address_of(words), 8, "", False),), (1, 1, 1), b"")
        )
        engine.stops_loops = words[1] < 2 * LIMIT - 1
        engine.release(lambda: engine.planner.forget(probe))
    return LIMIT if engine.stops_loops else None


def warn_if_cut_short(engine: Engine, program: Program) -> None:
    iterations = known_iterations(program.reflector, program.entry.function)
    if iterations >= LIMIT and loop_limit(engine):
        import warnings

        warnings.warn(
            f"the loops of {program.title} make {iterations:,} iterations, but {engine.info.name} "
            f"({engine.info.driver}) silently stops them after {LIMIT:,} in all: the result will "
            "be wrong. Use a current lavapipe, or another driver",
            KernelWarning,
            stacklevel=5,
        )


def _probe() -> bytes:
    """for (i = 0; i < words[0]; i++) words[1] = i;"""
    void, signature, uint, boolean, block, block_pointer, pointer, words, zero, one = range(1, 11)
    main, start, header, body, end, first, second, bound, i, following, goes_on = range(11, 22)
    shader, logical, glsl450, compute = 1, 0, 1, 5
    instructions = [
        (Op.Capability, shader),
        (Op.MemoryModel, logical, glsl450),
        (Op.EntryPoint, compute, main, *encode_string("main")),
        (Op.ExecutionMode, main, ExecutionMode.LocalSize, 1, 1, 1),
        (Op.Decorate, block, Decoration.Block),
        (Op.MemberDecorate, block, 0, Decoration.Offset, 0),
        (Op.MemberDecorate, block, 1, Decoration.Offset, 4),
        (Op.Decorate, words, Decoration.Binding, 0),
        (Op.TypeVoid, void),
        (Op.TypeFunction, signature, void),
        (Op.TypeInt, uint, 32, 0),
        (Op.TypeBool, boolean),
        (Op.TypeStruct, block, uint, uint),
        (Op.TypePointer, block_pointer, StorageClass.StorageBuffer, block),
        (Op.TypePointer, pointer, StorageClass.StorageBuffer, uint),
        (Op.Variable, block_pointer, words, StorageClass.StorageBuffer),
        (Op.Constant, uint, zero, 0),
        (Op.Constant, uint, one, 1),
        (Op.Function, void, main, 0, signature),
        (Op.Label, start),
        (Op.AccessChain, pointer, first, words, zero),
        (Op.AccessChain, pointer, second, words, one),
        (Op.Load, uint, bound, first),
        (Op.Branch, header),
        (Op.Label, header),
        (Op.Phi, uint, i, zero, start, following, body),
        (Op.ULessThan, boolean, goes_on, i, bound),
        (Op.LoopMerge, end, body, 0),
        (Op.BranchConditional, goes_on, body, end),
        (Op.Label, body),
        (Op.Store, second, i),
        (Op.IAdd, uint, following, i, one),
        (Op.Branch, header),
        (Op.Label, end),
        (Op.Return,),
        (Op.FunctionEnd,),
    ]
    return Module(0x10300, goes_on + 1, instructions).to_bytes()
