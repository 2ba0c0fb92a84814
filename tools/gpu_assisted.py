"""Run the faults of the sanitizer's tests under it, and under the validation layer's GPU-AV.

usage: python -m tools.gpu_assisted

It needs a current lavapipe and validation layer, set up as in `tools/test.sh`. The layer's device
has no robust access, since the layer would then report no access out of bounds.
"""

import collections
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import vkrun
from tests import conftest
from tests.instruments.sanitizer import test_mutants, test_undefined
from tests.instruments.sanitizer.helpers import case_for, case_of
from tests.instruments.sanitizer.kernels import BUGS, write_kernel
from vkrun.api.cases import prepare_case
from vkrun.backends.vulkan.driver import adapter

SETTINGS = """
khronos_validation.gpuav_enable = true
khronos_validation.gpuav_safe_mode = true
khronos_validation.validate_core = false
khronos_validation.enable_message_limit = false
"""


def faults(device: vkrun.Device) -> Iterator[tuple[str, Any]]:
    """Yield the group of each fault, and a prepared case that has it."""
    for kind, wrong, _, example in BUGS.values():
        yield f"Kernels with the fault `{kind}`", prepare_case(case_of(example, wrong), device)
    for body in "o[i] = a[i + 1];", "o[i + 1] = 1;":
        case = case_for(write_kernel(body), "64xi32", "64xi32")
        yield "Kernels that leave a buffer", prepare_case(case, device)
    for expression, good, bad, _ in test_undefined.EDGES:
        body, values = f"int exponent; r = float({expression});", [good, good, bad, good]
        case = test_undefined.case_with(body, values)
        yield "Kernels with the fault `undefined`", prepare_case(case, device)
    makers = {
        **dict.fromkeys(test_mutants.GUARDED, test_mutants.guarded_case),
        **dict.fromkeys(test_mutants.GALLERY, test_mutants.gallery_case),
        **dict.fromkeys(
            test_mutants.WITH_BARRIERS.values(), lambda x: case_of(*test_mutants.EXAMPLES[x])
        ),
    }
    for name, make in makers.items():
        for title, ready in test_mutants.each_mutant(device, make(name), name):
            yield f"Mutants: {title.rstrip('0123456789 ')}", ready


def main() -> None:
    total, ours, theirs = (collections.Counter[str]() for _ in range(3))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with vkrun.Device(backend="vulkan") as device:
            for group, ready in faults(device):
                total[group] += 1
                found = test_mutants.CheckedCase(ready, device.engine)
                found.run()
                ours[group] += any(each.kind != "mismatch" for each in found.findings)
        log = conftest.ValidationLog(folder)
        with Path(os.environ["VK_LAYER_SETTINGS_PATH"], "vk_layer_settings.txt").open("a") as file:
            file.write(SETTINGS)
        plain = {x for x in adapter.WANTED_FEATURES if "robust" not in x.lower()}
        with mock.patch.object(adapter, "WANTED_FEATURES", plain):
            device = vkrun.Device(backend="vulkan")
        for group, ready in faults(device):
            log.take()
            ready.run()
            device.synchronize()
            theirs[group] += "Validation Error" in log.take()
    version = ".".join(map(str, conftest.layer_version()))
    print(f"| Faults | In all | vkrun | GPU-AV {version} |\n|---|--:|--:|--:|")
    for group in total:
        print(f"| {group} | {total[group]} | {ours[group]} | {theirs[group]} |")


if __name__ == "__main__":
    main()
