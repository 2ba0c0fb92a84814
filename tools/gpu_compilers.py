"""Compile the MLIR gallery and some layers with Mesa's real AMD and Intel compilers.

From the repository's root: python -m tools.gpu_compilers

Nothing runs, so no GPU is needed. It needs Debian's mesa-vulkan-drivers, libdrm-dev and a C
compiler. It exits with 1 if a kernel spills, or cannot be compiled.
"""

import functools
import glob
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.compilers.mlir.models import ModelWriter

ROOT = Path(__file__).parent.parent
KERNELS = [*sorted(ROOT.glob("shaders/*.mlir")), ROOT / "benchmarks/gallery/linalg_matmul.mlir"]
ATTENTION = """
!t = tensor<2x256x128xf16>
func.func @f(%q: !t, %k: !t, %v: !t, %scale: f16, %out: !t) -> !t {
  %r = iree_linalg_ext.attention {indexing_maps = [
    affine_map<(b, m, d, t, n) -> (b, m, d)>, affine_map<(b, m, d, t, n) -> (b, t, d)>,
    affine_map<(b, m, d, t, n) -> (b, t, n)>, affine_map<(b, m, d, t, n) -> ()>,
    affine_map<(b, m, d, t, n) -> (b, m, n)>
  ]} ins(%q, %k, %v, %scale : !t, !t, !t, f16) outs(%out : !t) -> !t
  return %r : !t
}"""
ROTARY = """
!t = tensor<512x128xf32>
func.func @f(%x: !t, %position: !t, %period: !t) -> !t {
  %angle = arith.divf %position, %period : !t
  %sine = math.sin %angle : !t
  %r = arith.mulf %x, %sine : !t
  return %r : !t
}"""
_UNSUPPORTED = 3


def layers():
    """The name and the text of a model for each kind of schedule."""

    def convolution(w):
        operands = w.argument((2, 32, 30, 30)), w.argument((64, 32, 3, 3))
        return w.contract("n;c;y + i;x + j,fcij->nfyx", *operands, w.filled((2, 64, 28, 28), 0.0))

    def halves(w):
        operands = (w.argument((256, 256), "f16") for _ in range(2))
        return w.contract("mk,kn->mn", *operands, w.filled((256, 256), 0.0))

    def mlp(w):
        hidden = w.gelu(w.linear(w.argument((77, 250)), w.argument((1000, 250))))
        return w.linear(hidden, w.argument((250, 1000)))

    def rows(w):
        return w.transposed(w.softmax(w.layernorm(w.argument((128, 768)), statistics="f32")))

    for build in convolution, halves, mlp, rows:
        yield build.__name__, (w := ModelWriter()).text(build(w))
    yield "attention", ATTENTION
    yield "rotary", ROTARY


def build_pipelines(path):
    """In a child. The AMD driver has no fences without a GPU, so no backend can be opened on it."""
    from vkrun.backends.descriptors import DESCRIPTOR_KINDS
    from vkrun.backends.protocol import Shader, Slot
    from vkrun.backends.vulkan.driver.adapter import find_adapters
    from vkrun.backends.vulkan.driver.device import LogicalDevice
    from vkrun.backends.vulkan.driver.instance import Instance
    from vkrun.backends.vulkan.resources.pipeline import ComputePipeline
    from vkrun.compilers import cached
    from vkrun.compilers.mlir import target
    from vkrun.runtime.launch.pipelines import subgroups_of
    from vkrun.runtime.launch.program import Program
    from vkrun.spirv.passes.normalization import Adjustment, normalize

    [adapter] = find_adapters(Instance(validate=False))
    device, has = LogicalDevice(adapter), adapter.target
    wanted = target.of(
        has.capabilities,
        has.features,
        has.subgroup_size,
        has.cooperative_matrices,
        False,
        has_sized_subgroups=has.max_sized_subgroups > 0,
        max_storage_buffers=has.max_storage_buffers,
    )._replace(subgroup_sizes=has.subgroup_sizes, max_sized_subgroups=has.max_sized_subgroups)
    for code in cached.compile_file(path, cached.read(path)[0], wanted).modules:
        program = Program(code)
        entry = program.entry
        code = normalize(program.analysis, entry, [Adjustment()] * len(entry.bindings))
        slots = tuple(Slot(DESCRIPTOR_KINDS[binding.kind], 1) for binding in entry.bindings)
        subgroups = program.uses_subgroups, *subgroups_of(program, has)
        ComputePipeline(device, Shader(code, slots, entry.push_constant_bytes, *subgroups, False))


def amd(report):
    spills = sum(map(int, re.findall(r"Spilled [SV]GPRs: (\d+)", report)))
    return f"{max(map(int, re.findall(r'(?m)^VGPRs: (.+)', report)))} VGPRs, {spills} spills"


def intel(report):
    """It compiles several widths, and only the narrowest may spill."""
    widths, spills = zip(
        *re.findall(r"SIMD(\d+) shader: .* (\d+):\d+ spills:fills", report), strict=True
    )
    return f"SIMD{max(map(int, widths))}, {sum(map(int, spills))} spills"


def cell(driver, settings, read, path):
    [manifest] = glob.glob(f"/usr/share/vulkan/icd.d/{driver}_icd*.json")
    environment = {**os.environ, **settings, "VK_ICD_FILENAMES": manifest}
    command = sys.executable, "-m", __spec__.name, path
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode == _UNSUPPORTED:
        return "lacks a feature"
    if result.returncode:
        sys.exit(f"{path.name} on {driver}: {result.stderr[-2000:]}")
    return read(result.stdout + result.stderr)


def main():
    spilling = []
    print("| Kernel | AMD (RDNA 2) | Intel (Iris Xe) |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        fake, source = f"{folder}/fake_i915.so", ROOT / "tools/fake_i915.c"
        flags = "-shared", "-fPIC", "-I/usr/include/libdrm"
        subprocess.run(["cc", *flags, source, "-o", fake], check=True)
        uncached = {"MESA_SHADER_CACHE_DISABLE": "true"}
        radeon = {"RADV_FORCE_FAMILY": "navi21", "RADV_DEBUG": "shaders,shaderstats,nocache"}
        iris = {"LD_PRELOAD": fake, "INTEL_NO_HW": "1", "INTEL_DEBUG": "cs"}
        for name, text in layers():
            Path(folder, f"linalg_{name}.mlir").write_text(text)
        paths = [*KERNELS, *sorted(Path(folder).glob("*.mlir"))]
        uncached["VKRUN_CACHE_DIR"] = folder
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            columns = [
                pool.map(functools.partial(cell, name, settings | uncached, read), paths)
                for name, settings, read in [("radeon", radeon, amd), ("intel", iris, intel)]
            ]
            for path, *cells in zip(paths, *columns, strict=True):
                print(f"| `{path.stem}` | {' | '.join(cells)} |", flush=True)
                spilling += [path.stem] * any(re.search(r" [1-9]\d* spills", x) for x in cells)
    return f"these spill: {', '.join(spilling)}" if spilling else 0


if __name__ == "__main__":
    if sys.argv[1:]:
        from vkrun import UnsupportedError

        try:
            build_pipelines(sys.argv[1])
        except UnsupportedError:
            sys.exit(_UNSUPPORTED)
    else:
        sys.exit(main())
