"""An executable on a device, as a callable."""

from vkrun.base.errors import quoted
from vkrun.runtime.functions.executor import Executor
from vkrun.runtime.functions.mlir_function import MlirFunction


class CompiledFunction(MlirFunction):
    """A compiled MLIR kernel or function. A call runs all its dispatches as one sequence."""

    runner: Executor

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self.device = executor.kernels.device

    def __repr__(self) -> str:
        return f"<vkrun MLIR function {quoted(self.name)} on {self.device.name}>"
