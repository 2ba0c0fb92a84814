"""Running a lowered host program under mlir-runner."""

import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from vkrun.errors import DeviceError, UnsupportedError
from vkrun.lowering import tools
from vkrun.lowering.program import Program


def run(program: Program, mgpu_library: str, environment: Mapping[str, str]) -> int:
    runner = Path(tools.companion("mlir-runner")).resolve()
    libraries = [mgpu_library]
    for name in ("c_runner_utils", "runner_utils"):  # For vector.print and printMemrefF32.
        found = sorted(runner.parent.parent.glob(f"lib*/libmlir_{name}.[sd]*"))
        libraries += map(str, found[:1])
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="vkrun-", suffix=".mlir"
    ) as file:
        file.write(program.host or "")
        file.flush()
        options = [
            f"--entry-point-result={program.host_result}",
            f"--shared-libs={','.join(libraries)}",
        ]
        try:
            status = subprocess.run([runner, file.name, *options], env=environment).returncode
        except OSError as error:
            raise UnsupportedError(f"cannot start {runner}: {error.strerror}") from None
    if status < 0:
        raise DeviceError(f"the program ended with the signal {signal.Signals(-status).name}")
    return status
