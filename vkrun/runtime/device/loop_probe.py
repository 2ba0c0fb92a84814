"""Finding out whether a driver silently stops loops, by running a long one."""

import contextlib

from vkrun.backends import host
from vkrun.base.errors import LoopLimitError
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.interception import Launch
from vkrun.runtime.launch.loop_guard import LIMIT
from vkrun.runtime.launch.program import Program
from vkrun.spirv.generated_grammar import Decoration, ExecutionMode, Op, StorageClass
from vkrun.spirv.module import Module, encode_string, make


def loop_limit(engine: Engine) -> int | None:
    words, probe = host.ffi.new("uint32_t[]", [2 * LIMIT, 0]), Program(_probe())
    with contextlib.suppress(LoopLimitError):
        engine.queue.execute(
            Launch(probe, (Span(None, host.address_of(words), 8),), (1, 1, 1), b"")
        )
    engine.queue.forget(probe)
    return LIMIT if words[1] < 2 * LIMIT - 1 else None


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
    return Module(0x10300, goes_on + 1, (make(*each) for each in instructions)).to_bytes()
