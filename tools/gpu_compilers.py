"""Compile the MLIR gallery with Mesa's real AMD and Intel compilers, and print their spills.

Nothing runs, so no GPU is needed. It needs Debian's mesa-vulkan-drivers, libdrm-dev and a C
compiler. It exits with 1 if a kernel cannot be compiled, or if one that vkrun has scheduled spills.
"""

import glob
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
KERNELS = [*sorted(ROOT.glob("shaders/*.mlir")), ROOT / "benchmarks/gallery/linalg_matmul.mlir"]
_UNSUPPORTED = 3


def build_pipelines(path):
    """In a child. The AMD driver has no fences without a GPU, so no backend can be opened on it."""
    from vkrun.backends.descriptors import DESCRIPTOR_KINDS
    from vkrun.backends.protocol import Shader, Slot
    from vkrun.backends.vulkan.adapter import find_adapters
    from vkrun.backends.vulkan.device import LogicalDevice
    from vkrun.backends.vulkan.instance import Instance
    from vkrun.backends.vulkan.pipeline import Pipeline
    from vkrun.compilers import cached
    from vkrun.compilers.mlir import target
    from vkrun.runtime.pipelines import subgroups_of
    from vkrun.runtime.program import Program
    from vkrun.spirv.passes.normalize import Adjustment, normalize

    [adapter] = find_adapters(Instance(validate=False))
    device, has = LogicalDevice(adapter), adapter.target
    wanted = target.of(
        has.capabilities, has.features, has.subgroup_size, has.cooperative_matrices, False
    )
    for code in cached.compile_file(path, cached.read(path)[0], wanted, None, None).modules:
        program = Program(code)
        entry = program.entry
        code = normalize(program.analysis, entry, [Adjustment()] * len(entry.bindings))
        slots = tuple(Slot(DESCRIPTOR_KINDS[binding.kind], 1) for binding in entry.bindings)
        subgroups = program.uses_subgroups, *subgroups_of(program, has)
        Pipeline(device, Shader(code, slots, entry.push_constant_bytes, *subgroups, False))


def amd(report):
    spills = sum(map(int, re.findall(r"Spilled [SV]GPRs: (\d+)", report)))
    return f"{max(map(int, re.findall(r'(?m)^VGPRs: (.+)', report)))} VGPRs, {spills} spills"


def intel(report):
    """It compiles several widths, and uses the last."""
    width, spills = re.findall(r"SIMD(\d+) shader: .* (\d+):\d+ spills:fills", report)[-1]
    return f"SIMD{width}, {spills} spills"


def cell(driver, settings, read, path):
    [manifest] = glob.glob(f"/usr/share/vulkan/icd.d/{driver}_icd*.json")
    environment = {**os.environ, **settings, "VK_ICD_FILENAMES": manifest}
    command = sys.executable, __file__, path
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode == _UNSUPPORTED:
        return "lacks a feature"
    if result.returncode:
        sys.exit(f"{path.name} on {driver}: {result.stderr[-2000:]}")
    return read(result.stdout + result.stderr)


def main():
    print("| Kernel | AMD (RDNA 2) | Intel (Iris Xe) |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        fake, source = f"{folder}/fake_i915.so", ROOT / "tools/fake_i915.c"
        flags = "-shared", "-fPIC", "-I/usr/include/libdrm"
        subprocess.run(["cc", *flags, source, "-o", fake], check=True)
        uncached = {"MESA_SHADER_CACHE_DISABLE": "true"}
        radeon = {"RADV_FORCE_FAMILY": "navi21", "RADV_DEBUG": "shaders,shaderstats,nocache"}
        iris = {"LD_PRELOAD": fake, "INTEL_NO_HW": "1", "INTEL_DEBUG": "cs"}
        for number, path in enumerate(KERNELS):
            own = uncached | {"VKRUN_CACHE_DIR": f"{folder}/{number}"}
            cells = cell("radeon", radeon | own, amd, path), cell("intel", iris | own, intel, path)
            print(f"| `{path.stem}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        from vkrun import UnsupportedError

        try:
            build_pipelines(sys.argv[1])
        except UnsupportedError:
            sys.exit(_UNSUPPORTED)
    else:
        main()
