"""Rules of Vulkan that the CPU drivers forgive, checked on the modules that a GPU would get."""

import pytest

import vkrun
from tests import support
from tests.compilers.mlir import helpers
from tests.kernel_files import write
from tests.simulated_gpu.scripts import cli, modules
from vkrun.compilers.mlir import target
from vkrun.spirv.generated_grammar import Decoration, ExecutionMode, Op, StorageClass
from vkrun.spirv.parsing import parse

PICK = """
layout(binding = 0) buffer X { float v[]; } x[2];
layout(binding = 1, r32ui) uniform uimage2D counts[2];
void main() {
  uint i = gl_LocalInvocationIndex;
  atomicAdd(x[nonuniformEXT(i % 2)].v[i], 1.0);
  x[nonuniformEXT(1 - i % 2)].v[i] = 7;
  imageAtomicAdd(counts[nonuniformEXT(i % 2)], ivec2(0), 1);
}"""


def descriptor_uses(module):
    """For each use of a chosen descriptor: the opcode, and whether it is marked NonUniform."""
    arrays = {
        each.result
        for each in module.find(Op.Variable)
        if each.storage_class in (StorageClass.StorageBuffer, StorageClass.UniformConstant)
        and module.define(module.pointee(each.result)).opcode == Op.TypeArray
    }
    chosen = {each.result for each in module.find(Op.AccessChain) if each.base in arrays}
    chosen |= {each.result for each in module.find(Op.ImageTexelPointer)}
    chosen |= {
        each.result
        for each in module.find(Op.Load)
        if module.define(each.result_type).opcode == Op.TypeImage
    }
    users = Op.Store, Op.ArrayLength, Op.AtomicCompareExchange, Op.ImageQuerySize
    return {
        (opcode, module.has(value, Decoration.NonUniform))
        for opcode in users
        for each in module.find(opcode)
        for value in chosen.intersection(each.used_ids)
    }


@pytest.mark.device
def test_every_pass_keeps_non_uniform(simulate):
    """Without the mark, AMD takes one lane's descriptor for the whole subgroup."""
    if (
        "StorageImageArrayNonUniformIndexing"
        not in vkrun.Device("lavapipe").engine.target.capabilities
    ):
        pytest.skip("this lavapipe cannot choose a descriptor for each lane")
    simulate("amd")
    extensions = "EXT_nonuniform_qualifier EXT_shader_atomic_float"
    write("pick.comp", support.glsl_text(PICK, 4, extensions))
    values = "4xf32=1", "4xf32=2", "1x1xu32", "1x1xu32"
    cli("check", "pick.comp", "--args", *values, "--grid", 1, "--expect", "1:7,3,7,3")
    assert descriptor_uses(modules()[-1]) == {
        (Op.Store, True),
        (Op.ArrayLength, True),
        (Op.AtomicCompareExchange, True),
        (Op.ImageQuerySize, True),
    }


@pytest.mark.parametrize(
    ("op", "source", "result"), [("truncf", "f32", "f16"), ("sitofp", "i32", "f32")]
)
def test_one_rounding_mode_holds_for_every_width(tmp_path, op, source, result):
    """Intel's and Apple's drivers cannot set it for one width alone."""
    support.tool("mlir-opt-22")
    body = f"""%x = memref.load %a[] : memref<{source}>
        %y = arith.{op} %x : {source} to {result}
        memref.store %y, %b[] : memref<{result}>"""
    path = helpers.save(
        tmp_path, helpers.kernel(f"%a: memref<{source}>, %b: memref<{result}>", body)
    )
    with vkrun.Device("lavapipe") as device:
        [code] = helpers.compile_to_spirv(path, device)
    modes = parse(code).find(Op.ExecutionMode)
    widths = [each.parameters for each in modes if each.mode == ExecutionMode.RoundingModeRTE]
    assert sorted(widths) == [(16,), (32,), (64,)]


def test_a_device_that_cannot_round_every_width_is_asked_for_none():
    features = {"shaderRoundingModeRTEFloat16", "shaderRoundingModeRTEFloat32"}
    assert len(target.of({"Float16"}, features, 32, (), False).float_modes) == 2
    assert target.of({"Float16", "Float64"}, features, 32, (), False).float_modes == ()
