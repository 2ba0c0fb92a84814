"""The kernels of one executable on a device, each made when it is first needed."""

import struct
from collections.abc import Sequence

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.executable.function import Executable
from vkrun.executable.steps import Dispatch, push_format
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.launch.program import Program
from vkrun.spirv.analysis.facts import Analysis


class KernelTable:
    """Modules by number. One that only the fallback steps use is not even parsed until they run."""

    def __init__(
        self,
        executable: Executable,
        device: PlainDevice,
        subgroup_size: int | None,
        origin: files.Path | None,
    ) -> None:
        """Take the subgroup size that the user requires, and the source that findings name."""
        self.device = device
        self._executable, self._subgroup_size, self._origin = executable, subgroup_size, origin
        self.programs: dict[int, Program] = {}  # Those that have been parsed.
        self._kernels: dict[tuple[int, tuple[int, ...]], Kernel] = {}

    def program(self, module: int) -> Program:
        """Return a module's program, with the defaults of its specialization constants."""
        if module not in self.programs:
            self.programs[module] = self._new_program(module, self._executable.modules[module], ())
        return self.programs[module]

    def parameters_of(self, dispatch: Dispatch) -> Sequence[Parameter]:
        """Return the parameters of a dispatch's kernel, which must be those that it is given."""
        program = self.program(dispatch.module)
        pushed = struct.calcsize(push_format(each.type for each in dispatch.push))
        is_plain = all(x.binding and x.binding.block for x in program.parameters)
        given = len(dispatch.buffers), pushed
        if not is_plain or given != (len(program.parameters), program.entry.push_constant_bytes):
            raise InputError(f"the compiled code is damaged: a launch does not fit {program.title}")
        return program.parameters

    def kernel(self, module: int, spec: tuple[int, ...] = ()) -> Kernel:
        """Return a module's kernel for these constants. Raise if the device cannot run it."""
        if (module, spec) not in self._kernels:
            program = self.program(module)
            specialized = self._new_program(module, program.analysis, spec) if spec else program
            self._kernels[module, spec] = Kernel(specialized, self.device)
        return self._kernels[module, spec]

    def _new_program(self, module: int, code: bytes | Analysis, spec: Sequence[int]) -> Program:
        program, engine = Program(code, spec=dict(enumerate(spec))), self.device.engine
        program.origin, program.is_validated = self._origin, True
        program.is_from_linalg = any(self._executable.schedules[module : module + 1])
        program.widens_accesses = engine.quirks.splits_vectors
        if program.uses_subgroups and self._subgroup_size in engine.target.subgroup_sizes:
            program.subgroup_size = self._subgroup_size
        return program
