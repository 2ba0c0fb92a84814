"""Finding out whether a driver silently stops loops, by running a long one."""

import contextlib
from collections.abc import Callable

from vkrun.base.errors import LoopLimitError
from vkrun.instruments.builder import Instrumenter
from vkrun.instruments.loop_limit import LIMIT
from vkrun.instruments.loop_limit.sentinel import emit_empty_loop
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    AddressingModel,
    Capability,
    ExecutionMode,
    ExecutionModel,
    FunctionControl,
    MemoryModel,
    Op,
)
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Module, encode_string, make

_SPIRV_1_3 = 0x10300


def measure_limit(launch: Callable[[bytes, memoryview], None]) -> int | None:
    """Return the driver's limit, if it has one. `launch` runs a module once, on one buffer."""
    words = memoryview(bytearray(4)).cast("I")
    words[0] = 2 * LIMIT
    code = Instrumenter(_empty_kernel())
    with code.new_entry_function():
        code.write_log(0, emit_empty_loop(code, code.read_log(0)))
    with contextlib.suppress(LoopLimitError):
        launch(code.finish().to_bytes(), words)
    return LIMIT if words[0] < 2 * LIMIT else None


def _empty_kernel() -> KernelModule:
    """Return a kernel of one invocation that does nothing. No compiler need be installed."""
    code = ModuleBuilder(Module(_SPIRV_1_3, 1, []))
    code.require(Capability.Shader)
    code.memory_model.append(make(Op.MemoryModel, AddressingModel.Logical, MemoryModel.GLSL450))
    void = code.declare(Op.TypeVoid)
    main = code.emit(Op.Function, void, FunctionControl.None_, code.declare(Op.TypeFunction, void))
    code.add(Op.Label, code.new_id())
    code.add(Op.Return)
    code.add(Op.FunctionEnd)
    entry = make(Op.EntryPoint, ExecutionModel.GLCompute, main, *encode_string("main"))
    code.entry_points.append(entry)
    code.add_execution_mode(ExecutionMode.LocalSize, 1, 1, 1)
    return KernelModule(Analysis(code.finish()))
