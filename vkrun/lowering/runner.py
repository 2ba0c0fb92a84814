"""Running a lowered host program under mlir-runner."""

import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from vkrun.errors import DeviceError
from vkrun.lowering import tools
from vkrun.lowering.program import Program


def run(program: Program, mgpu_library: str, environment: Mapping[str, str]) -> int:
    runner = Path(tools.companion("mlir-runner")).resolve()
    libraries = [mgpu_library]
    for name in ("c_runner_utils", "runner_utils"):  # For vector.print and printMemrefF32.
        found = sorted(runner.parent.parent.glob(f"lib*/libmlir_{name}.[sd]*"))
        libraries += map(str, found[:1])
    options = [
        f"--entry-point-result={program.host_result}",
        f"--shared-libs={','.join(libraries)}",
    ]
    with tools.scratch_folder() as folder:  # The program keeps its standard input.
        path = folder / "host.mlir"
        path.write_text(program.host or "", "utf-8")
        status = subprocess.run([runner, path, *options], env=environment, check=False).returncode
    if status < 0:
        raise DeviceError(f"the program ended with the signal {signal.Signals(-status).name}")
    return status
