"""The settings of IREE that are tried. None of its own targets describes lavapipe."""

import re


def described_target(subgroup_ops: str, subgroup_size: int) -> list[str]:
    limits = (
        "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, "
        f"subgroup = {subgroup_ops}, subgroup_size_choices = [{subgroup_size}], "
        "max_workgroup_sizes = [1024, 1024, 1024], max_thread_count_per_workgroup = 1024, "
        "max_workgroup_memory_bytes = 32768, max_workgroup_counts = [65535, 65535, 65535]"
    )
    gpu = f'#iree_gpu.target<arch = "", features = "spirv:v1.6,cap:Shader", wgp = <{limits}>>'
    settings = f"{{iree_codegen.target_info = {gpu}}}"
    executable = f'#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {settings}>'
    return [f'--iree-hal-target-device=#hal.device.target<"vulkan", [{executable}]>']


IREE_TARGETS = {
    "default": ["--iree-hal-target-device=vulkan"],
    "adreno": ["--iree-hal-target-device=vulkan", "--iree-vulkan-target=adreno"],
    "valhall4": ["--iree-hal-target-device=vulkan", "--iree-vulkan-target=valhall4"],
    "subgroup8": described_target("shuffle|arithmetic", 8),
    "plain8": described_target("none", 8),
    "plain32": described_target("none", 32),
}


def iree_targets(source: bytes) -> dict[str, list[str]]:
    """Flags by name: each target alone, and with each preprocessing that could help here."""
    img2col = "util.func(iree-global-opt-convert-conv2d-to-img2col)"
    passes: dict[str, str] = {}
    if b"conv_2d" in source:
        passes |= {"nhwc": "iree-preprocessing-transpose-convolution-pipeline", "img2col": img2col}
    for operands in re.findall(rb"matmul ins\(.*?\)", source):
        sizes = [int(size) for matrix in re.findall(rb"(\d+)x(\d+)xf", operands) for size in matrix]
        if 1 not in sizes and any(size % 16 for size in sizes):
            passes["padded"] = (
                f"{img2col},util.func(iree-preprocessing-pad-linalg-ops{{pad-size=32}})"
            )
    targets = dict(IREE_TARGETS)
    for suffix, pipeline in passes.items():
        flag = f"--iree-preprocessing-pass-pipeline=builtin.module({pipeline})"
        targets |= {f"{name}+{suffix}": [*flags, flag] for name, flags in IREE_TARGETS.items()}
    return targets
