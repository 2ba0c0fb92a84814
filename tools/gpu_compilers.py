"""Compile the MLIR gallery and some layers with Mesa's real AMD and Intel compilers.

From the repository's root: python -m tools.gpu_compilers

Nothing runs, so no GPU is needed. It needs Debian's mesa-vulkan-drivers, libdrm-dev and a C
compiler, and for RDNA 3 the Mesa 25 that `make test` unpacks. It exits with 1 if a kernel spills
or cannot be compiled, or if the main loop of a product is worse than ggml's medium one.
"""

import glob
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.compilers.mlir.models import ModelWriter
from tools import inner_loops

ROOT = Path(__file__).parent.parent
KERNELS = [*sorted(ROOT.glob("shaders/*.mlir")), ROOT / "benchmarks/gallery/linalg_matmul.mlir"]
ATTENTION = """
!t = tensor<16x512x128xf16>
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
NEWER_RADV = ROOT / ".tools/radv"
# For one lane of RDNA 3. ggml's blocks of 64x64 have 3, 2.7, 32 and 12.
MOST_LOADS_FOR_A_MATRIX_OP, FEWEST_SUBGROUPS = 3, 8
FEWEST_FOR_A_SHARED_FLOAT, FEWEST_FOR_A_GLOBAL_FLOAT = 2.6, 32
_NEXT, _UNSUPPORTED = "\n== next file ==\n", "lacks a feature"


def layers():
    """The name and the text of a model for each kind of schedule."""

    def convolution(w):
        operands = w.padded(w.argument((2, 32, 28, 28)), 1), w.argument((64, 32, 3, 3))
        return w.contract("n;c;y + i;x + j,fcij->nfyx", *operands, w.filled((2, 64, 28, 28), 0.0))

    def decoding(w):
        return w.softmax(w.linear(w.argument((4, 512)), w.argument((32000, 512))))

    def mlp(w):
        hidden = w.gelu(w.linear(w.argument((77, 250)), w.argument((1000, 250))))
        return w.linear(hidden, w.argument((250, 1000)))

    def rows(w):
        return w.transposed(w.softmax(w.layernorm(w.argument((128, 768)), statistics="f32")))

    def exported_attention(w):
        weights = w.softmax(w.linear(w.argument((8192, 64)), w.argument((500, 64))))
        return w.contract("qk,kd->qd", weights, w.argument((500, 64)), w.filled((8192, 64), 0.0))

    for build in convolution, decoding, mlp, rows, exported_attention:
        yield build.__name__, (w := ModelWriter()).text(build(w))
    yield "attention", ATTENTION
    yield "rotary", ROTARY


def products():
    """The name and the text of each product whose main loop is held to the limits."""
    for element, size, spec in [
        ("f32", 2048, "mk,kn->mn"),
        ("f32", 1024, "mk,nk->mn"),
        ("f16", 2048, "mk,kn->mn"),
        ("f16", 1024, "mk,nk->mn"),
    ]:
        w, shape = ModelWriter(), (size, size)
        operands = w.argument(shape, element), w.argument(shape, element), w.filled(shape, 0.0)
        yield f"{element}_{size}_{spec[3:5]}", w.text(w.contract(spec, *operands))


def build_pipelines(paths):
    """In a child. The AMD driver has no fences without a GPU, so no backend can be opened on it."""
    from vkrun import UnsupportedError
    from vkrun.api.compilation import target_of
    from vkrun.backends.descriptors import DESCRIPTOR_KINDS
    from vkrun.backends.protocol import Shader, Slot
    from vkrun.backends.vulkan.driver.adapter import find_adapters
    from vkrun.backends.vulkan.driver.device import LogicalDevice
    from vkrun.backends.vulkan.driver.instance import Instance
    from vkrun.backends.vulkan.resources.pipeline import ComputePipeline
    from vkrun.compilers import cached
    from vkrun.compilers.options import DEFAULT_OPTIONS
    from vkrun.runtime.launch.pipelines import subgroups_of
    from vkrun.runtime.launch.program import Program
    from vkrun.spirv.passes.normalization import Adjustment, normalize

    [adapter] = find_adapters(Instance(validate=False))
    device, has = LogicalDevice(adapter), adapter.target
    target = target_of(has, adapter.quirks, DEFAULT_OPTIONS)
    for path in paths:
        try:
            executable = cached.compile_file(path, cached.read(path)[0], target)
        except UnsupportedError:
            os.write(2, f"{_UNSUPPORTED}{_NEXT}".encode())
            continue
        for code, schedule in zip(executable.modules, executable.schedules, strict=True):
            program = Program(code)
            entry = program.entry
            code = normalize(program.analysis, entry, [Adjustment()] * len(entry.bindings))
            slots = tuple(Slot(DESCRIPTOR_KINDS[binding.kind], 1) for binding in entry.bindings)
            subgroups = program.uses_subgroups, *subgroups_of(program, has)
            shader = Shader(code, slots, entry.push_constant_bytes, *subgroups, False)
            os.write(2, f"Schedule: {schedule}\n".encode())
            ComputePipeline(device, shader)
        os.write(2, _NEXT.encode())


def reports_of(manifest, settings, paths):
    """Return what a driver prints while it compiles each file."""
    environment = {**os.environ, **settings, "VK_ICD_FILENAMES": str(manifest)}
    command = sys.executable, "-m", __spec__.name, *paths
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    reports = result.stderr.split(_NEXT)
    if result.returncode:
        sys.exit(f"{paths[len(reports) - 1].name} on {manifest}: {reports[-1][-2000:]}")
    return reports[:-1]


def amd(report):
    spills = sum(map(int, re.findall(r"Spilled [SV]GPRs: (\d+)", report)))
    return f"{max(map(int, re.findall(r'(?m)^VGPRs: (.+)', report)))} VGPRs, {spills} spills"


def intel(report):
    """It compiles several widths, and only the narrowest may spill."""
    widths, spills = zip(
        *re.findall(r"SIMD(\d+) shader: .* (\d+):\d+ spills:fills", report), strict=True
    )
    return f"SIMD{max(map(int, widths))}, {sum(map(int, spills))} spills"


def spilling(paths, columns):
    """Print a row of registers for each file, and yield those that spill."""
    print("| Kernel | AMD (RDNA 2) | Intel (Iris Xe) |\n|---|---|---|")
    for path, *reports in zip(paths, *columns, strict=True):
        pairs = zip((amd, intel), reports, strict=True)
        cells = [_UNSUPPORTED if _UNSUPPORTED in report else read(report) for read, report in pairs]
        print(f"| `{path.stem}` | {' | '.join(cells)} |")
        if any(re.search(r" [1-9]\d* spills", cell) for cell in cells):
            yield f"{path.stem} spills"


def worse_loops(paths, reports):
    """Print the main loop of each product on RDNA 3, and yield those that break a limit."""
    print("\n| Product | Schedule | Main loop | Registers | Subgroups to a SIMD |")
    print("|---|---|---|---|---|")
    for path, report in zip(paths, reports, strict=True):
        loop, registers = inner_loops.main_loop(report), amd(report)
        subgroups = int(re.search(r"Subgroups per SIMD: (\d+)", report)[1])
        if "f16" in path.stem:
            loads = loop.shared_loads / max(loop.matrix_ops, 1)
            said = f"{loop.matrix_ops} matrix ops, {loads:.1f} shared loads for each"
            is_good = loop.matrix_ops and loads <= MOST_LOADS_FOR_A_MATRIX_OP
        else:
            shared, far = (loop.multiply_adds / x for x in (loop.shared_floats, loop.global_floats))
            said = f"{loop.multiply_adds} FMAs: {shared:.1f} for a shared float"
            said += f", {far:.0f} for a global one"
            is_good = shared >= FEWEST_FOR_A_SHARED_FLOAT and far >= FEWEST_FOR_A_GLOBAL_FLOAT
        said += f"; {loop.other_vector_ops} other vector ops"
        schedule = re.search("Schedule: (.*)", report)[1]
        print(f"| `{path.stem}` | {schedule} | {said} | {registers} | {subgroups} |")
        if not (is_good and subgroups >= FEWEST_SUBGROUPS and registers.endswith(" 0 spills")):
            yield f"{path.stem} breaks a limit"


def main():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def saved(prefix, sources):
            paths = {Path(folder, f"{prefix}{name}.mlir"): text for name, text in sources}
            return [path for path, text in paths.items() if path.write_text(text)]

        def start(manifest, settings, paths):
            uncached = {"MESA_SHADER_CACHE_DISABLE": "true", "VKRUN_CACHE_DIR": folder}
            return pool.submit(reports_of, manifest, settings | uncached, paths)

        fake, source = f"{folder}/fake_i915.so", ROOT / "tools/fake_i915.c"
        flags = "-shared", "-fPIC", "-I/usr/include/libdrm"
        subprocess.run(["cc", *flags, source, "-o", fake], check=True)
        settings = {
            "radeon": {"RADV_FORCE_FAMILY": "navi21", "RADV_DEBUG": "shaders,shaderstats,nocache"},
            "intel": {"LD_PRELOAD": fake, "INTEL_NO_HW": "1", "INTEL_DEBUG": "cs"},
        }
        large = saved("", products())
        paths = [*KERNELS, *saved("linalg_", layers()), *large[:2]]
        columns = [
            start(*glob.glob(f"/usr/share/vulkan/icd.d/{driver}_icd*.json"), own, paths)
            for driver, own in settings.items()
        ]
        faults = [*spilling(paths, [column.result() for column in columns])]
        if (manifest := NEWER_RADV / "radeon_icd.json").exists():
            rdna3 = {"RADV_FORCE_FAMILY": "navi31", "RADV_DEBUG": "asm,cs,shaderstats,nocache"}
            rdna3["LD_LIBRARY_PATH"] = str(NEWER_RADV)
            *reports, fused = start(
                manifest, rdna3, [*large, *saved("", [("attention", ATTENTION)])]
            ).result()
            faults += worse_loops(large, reports)
            print(f"\nAttention: {re.search('Schedule: (.*)', fused)[1]}; {amd(fused)}")
            faults += ["attention spills on RDNA 3"] * (not amd(fused).endswith(" 0 spills"))
        elif os.environ.get("CI"):
            faults.append(f"{manifest} is missing")
    return "; ".join(faults) or 0


if __name__ == "__main__":
    sys.exit(build_pipelines(sys.argv[1:]) if sys.argv[1:] else main())
