"""Code for warps of 32 on a GPU whose subgroups have 64, and lanes that must meet again."""

import pytest

import vkrun
from tests import support
from tests.compilers.mlir.codegen.subgroups.test_emulation import UNEVEN, declaring
from tests.compilers.mlir.helpers import kernel
from tests.kernel_files import write
from tests.simulated_gpu.scripts import calls, modules, python
from vkrun.spirv.generated_grammar import ExecutionMode, Op

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def compiler():
    support.tool("mlir-opt-22")


def shuffles(*widths):
    """Each invocation takes its neighbour's number, once for each width."""
    lines = ["%i = gpu.thread_id x", "%v0 = arith.index_cast %i : index to i32"]
    lines.append("%one = arith.constant 1 : i32")
    for n, width in enumerate(widths):
        lines.append(f"%width{n} = arith.constant {width} : i32")
        lines.append(f"%v{n + 1}, %valid{n} = gpu.shuffle xor %v{n}, %one, %width{n} : i32")
    lines.append(f"memref.store %v{len(widths)}, %x[%i] : memref<128xi32>")
    return kernel("%x: memref<128xi32>", "\n".join(lines), "128, 1, 1")


def test_the_driver_is_asked_for_the_size_that_a_kernel_is_written_for(simulate):
    simulate("amd", lanes=32)
    texts = shuffles(32), shuffles(32, 64), shuffles(64, 32), declaring(shuffles(8), 32)
    for number, text in enumerate(texts):
        write(f"{number}.mlir", text)
    python("""
        for number in range(4):
            vkrun.load(f"{number}.mlir")(np.zeros(128, "i4"), grid=1)
    """)
    assert [each["subgroup_size"] for each in calls("pipeline")] == [32, 64, 64, 32]
    assert all(any(each.find(Op.GroupNonUniformShuffle)) for each in modules())


@pytest.mark.parametrize(("backend", "lanes", "width"), [("auto", 64, 32), ("kompute", 0, 8)])
def test_a_size_that_the_driver_cannot_promise_is_emulated(simulate, backend, lanes, width):
    """The first device has only subgroups of 64. Kompute cannot ask for full ones of any size."""
    simulate("amd", backend, lanes=lanes)
    write("warps.mlir", shuffles(width))
    python("""
        vkrun.load("warps.mlir")(x := np.zeros(128, "i4"), grid=1)
        assert (x == np.arange(128) ^ 1).all()
    """)
    assert not any(any(each.find(Op.GroupNonUniformShuffle)) for each in modules())


@pytest.mark.device
def test_lanes_meet_again_after_a_branch(simulate):
    """A current lavapipe has the mode for it. Without one, the subgroups must be emulated."""
    has_mode = "shaderMaximalReconvergence" in vkrun.Device("lavapipe").engine.target.features
    simulate("nvidia")
    write("uneven.mlir", UNEVEN)
    python("""
        x = np.arange(160, dtype="i4")
        vkrun.load("uneven.mlir")(found := x.copy(), grid=1)
        lanes = vkrun.Device().engine.target.subgroup_size
        vkrun.reference("uneven.mlir", subgroup_size=lanes)(x, grid=1)
        assert (found == x).all()
    """)
    [module] = modules()
    modes = [each.mode for each in module.find(Op.ExecutionMode)]
    assert (ExecutionMode.MaximallyReconvergesKHR in modes) == has_mode
    assert any(module.find(Op.GroupNonUniformIAdd)) == has_mode
