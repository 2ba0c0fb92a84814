"""Drivers that silently stop loops.

Some versions of lavapipe give each invocation 65,535 iterations for all its loops together. A
kernel finds out whether this one does, since that is surer than a list of versions.
"""

from collections.abc import Sequence

from vkrun.backends import host
from vkrun.backends.protocol import Pointer
from vkrun.base.errors import KernelWarning
from vkrun.runtime.engine import Engine
from vkrun.runtime.interception import Launch
from vkrun.runtime.memref import Span
from vkrun.runtime.program import Program
from vkrun.runtime.recent import Key
from vkrun.spirv.analysis.loops import Inputs, Loops
from vkrun.spirv.generated_grammar import Decoration, ExecutionMode, Op, StorageClass
from vkrun.spirv.module import Module, encode_string, make

LIMIT = 65_535


def loop_limit(engine: Engine) -> int | None:
    if engine.stops_loops is None:
        words = host.ffi.new("uint32_t[]", [2 * LIMIT, 0])
        probe = Program(_probe())
        engine.execute(Launch(probe, (Span(None, host.address_of(words), 8),), (1, 1, 1), b""))
        engine.stops_loops = words[1] < 2 * LIMIT - 1
        engine.forget(probe)
    return LIMIT if engine.stops_loops else None


class LoopWatch:
    """Warns, once, of a kernel whose loops this driver will cut short."""

    def __init__(self, engine: Engine, program: Program) -> None:
        self._engine, self._program = engine, program
        self._loops = Loops(program.analysis, program.entry.function)
        self._last: object = None
        self.needs_launches = self._loops.depends_on_inputs
        self._judge(Inputs(b"", {}))

    def launch(self, key: Key, pointers: Sequence[Pointer], push: bytes, owners: object) -> None:
        """As `Engine.launch`, for loops whose bounds are push constants or lengths of buffers."""
        self._engine.launch(key, pointers, push, owners)
        _, forms, _ = key
        self.notice([form.size for form in forms], push)

    def notice(self, sizes: list[int], push: bytes) -> None:
        """Judge a launch whose arguments have these sizes."""
        program = self._program
        if self.needs_launches and (push, sizes) != self._last:
            self._last = push, sizes
            lengths = {
                variable: -((binding.min_size - size) // binding.stride)
                for parameter, size in zip(program.parameters, sizes, strict=False)
                if (binding := parameter.binding) and binding.stride
                for variable in binding.variables
            }
            self._judge(Inputs(push, lengths))

    def _judge(self, inputs: Inputs) -> None:
        iterations, info = self._loops.iterations(inputs), self._engine.info
        if iterations < LIMIT:
            return
        self.needs_launches = False
        if loop_limit(self._engine):
            import warnings

            warnings.warn(
                f"the loops of {self._program.title} make {iterations:,} iterations, but "
                f"{info.driver or info.name} silently stops them after {LIMIT:,} in all, so the "
                "result is wrong: use a current lavapipe, or another driver",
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
    return Module(0x10300, goes_on + 1, (make(*each) for each in instructions)).to_bytes()
