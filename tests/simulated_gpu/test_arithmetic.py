"""Division and sine as AMD's compiler has them: by a reciprocal, and in turns of f32."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vkrun
from tests import support
from tests.compilers.mlir import helpers
from vkrun.backends.vulkan.backend import VulkanBackend
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Decoration, GlslStd450, Op
from vkrun.spirv.parsing import parse


def as_on_amd(code):
    module = parse(code)
    builder = ModuleBuilder(module)

    def constant(type_, number):
        kind = module.define(type_)
        if kind.opcode == Op.TypeVector:
            parts = [constant(kind.component_type, number)] * kind.component_count
            return builder.declare(Op.ConstantComposite, type_, *parts)
        bits = np.array([number], f"f{kind.width // 8}").tobytes().ljust(4, b"\0")
        return builder.declare(Op.Constant, type_, *np.frombuffer(bits, "u4").tolist())

    def exactly(opcode, type_, *operands):
        builder.decorate(result := builder.emit(opcode, type_, *operands), Decoration.NoContraction)
        return result

    def rewrite(each):
        type_ = each.result_type
        if each.opcode == Op.FDiv:
            reciprocal = exactly(Op.FDiv, type_, constant(type_, 1), each.operand_2)
            product = exactly(Op.FMul, type_, each.operand_1, reciprocal)
            return each.replace(operand_1=product, operand_2=constant(type_, 1))
        if each.opcode == Op.ExtInst and each.instruction in (GlslStd450.Sin, GlslStd450.Cos):
            turns = exactly(Op.FMul, type_, *each.arguments, constant(type_, 1 / math.tau))
            return each.replace(
                arguments=(exactly(Op.FMul, type_, turns, constant(type_, math.tau)),)
            )
        return each

    builder.rewrite_code(rewrite)
    return builder.finish().to_bytes()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an op on arrays, in a kernel that is compiled for a GPU and then computes as one."""
    support.tool("mlir-opt-22")
    compile_ = VulkanBackend.compile
    monkeypatch.setattr(
        VulkanBackend, "compile", lambda self, x: compile_(self, x._replace(code=as_on_amd(x.code)))
    )
    with vkrun.Device("lavapipe", backend="vulkan") as device:
        chosen = device.engine.selection
        chosen.quirks = chosen.quirks._replace(runs_on_the_cpu=False, has_accurate_sine=False)

        def run(op, element, *operands, **options):
            t = helpers.shaped("tensor", operands[0].shape, element)
            names = ["%a", "%b"][: len(operands)]
            text = f"""func.func @f({", ".join(f"{name}: {t}" for name in names)}) -> {t} {{
                %r = {op} {", ".join(names)} : {t}
                return %r : {t}
            }}"""
            result = np.zeros_like(operands[0])
            helpers.load(tmp_path, text, device, **options)(*operands, result)
            return result

        yield run


@pytest.mark.parametrize("element", ["f16", "f32", "f64"])
@np.errstate(all="ignore")
def test_a_quotient_is_rounded_to_nearest(run, element):
    dtype, random = helpers.DTYPES[element], np.random.default_rng(0)
    info, whole = np.finfo(dtype), np.arange(1, 1001)
    ends = np.array([0, -0.0, 1, -3, info.tiny, info.max / 8, np.inf, -np.inf, np.nan], dtype)
    a, b = np.frombuffer(random.bytes(40_000 * dtype.itemsize), dtype).reshape(2, -1)
    a = np.concatenate([whole, 7 * whole, [info.max], np.repeat(ends, len(ends)), a], dtype=dtype)
    b = np.concatenate([whole, whole, [info.max], np.tile(ends, len(ends)), b], dtype=dtype)
    expected = a / b
    kept = ~np.any([(abs(x) > 0) & (abs(x) < info.tiny) for x in (a, b, expected)], axis=0)
    found = run("arith.divf", element, a, b)
    a, b, found, expected = (each[kept].astype(float) for each in (a, b, found, expected))
    assert_allclose(found, expected, rtol=2 * info.eps)
    # Near the ends of the range the low bits of a remainder are lost, but not those of an f16.
    least, most = (0, np.inf) if element == "f16" else (info.tiny / info.eps * 4, info.max / 2**30)
    is_moderate = (abs(a) >= least) & (abs(expected) >= least) & (abs(expected) < most)
    is_exact = is_moderate | (a == b)
    assert_array_equal(found[is_exact], expected[is_exact])
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_the_simulation_shows_in_fast_math(run):
    whole = np.arange(1, 1001, dtype="f4")
    assert (run("arith.divf", "f32", whole, whole, fast_math=True) < 1).any()
    angles = whole * 131
    assert abs(run("math.sin", "f32", angles, fast_math=True) - np.sin(angles)).max() > 1e-3


def test_the_angles_of_a_rotary_embedding(run):
    angles = np.arange(0, 131_072, 13, dtype="f4")
    assert_allclose(run("math.sin", "f32", angles), np.sin(angles.astype(float)), rtol=0, atol=2e-7)
