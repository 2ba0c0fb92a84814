"""Printing and assertions in lowered kernels."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import f32, i32, indices, kernel, launch, load, save

pytestmark = pytest.mark.slow

SHARE = kernel(
    "%parts: memref<?xi32>",
    r"""%zero = arith.constant 0 : i32
    %i = gpu.global_id x
    %count = memref.load %parts[%i] : memref<?xi32>
    %positive = arith.cmpi sgt, %count, %zero : i32
    cf.assert %positive, "100% of a share must be positive"
    gpu.printf "%d is %d\n", %i, %count : index, i32""",
    "2, 1, 1",
)


def test_printf_prints_just_its_text(device, tmp_path, capsys):
    body = r"""%i = gpu.global_id x
        %x = memref.load %values[%i] : memref<4xf32>
        %half = arith.truncf %x : f32 to f16
        %byte = arith.fptosi %x : f32 to i8
        gpu.printf "%lld: %.2f %g %d%%; ", %i, %x, %half, %byte : index, f32, f16, i8"""
    values = f32(1.5, -2.25, 0, 64)
    load(tmp_path, kernel("%values: memref<4xf32>", body, "2, 1, 1"), device)(values, grid=2)
    expected = "".join(f"{i}: {x:.2f} {x:g} {int(x)}%; " for i, x in enumerate(values))
    assert capsys.readouterr().out == expected


def test_a_kernel_prints_vectors_as_the_host_does(device_name, tmp_path):
    values = {
        "vector<2x2xf32>": "dense<[[0.1, -0.0], [1.0e10, 0x7F800000]]>",
        "vector<300xi8>": "dense<-7>",
        "vector<3xi1>": "dense<[true, false, true]>",
        "vector<i32>": "dense<4>",
        "f16": "0.333",
        "index": "12",
    }
    prints = [
        f"%v{n} = arith.constant {value} : {type_}\nvector.print %v{n} : {type_}"
        for n, (type_, value) in enumerate(values.items())
    ]
    prints += 'vector.print str "50% "', "vector.print punctuation <open>", "vector.print"
    outputs = []
    for body in "\n".join(prints), launch("\n".join(prints)):
        path = save(tmp_path, f"func.func @main() {{ {indices(1)}\n{body}\nreturn }}")
        outputs.append(support.vkrun(path, "--device", device_name).stdout)
    assert outputs[0] == outputs[1] and "( ( 0.1, -0 ), ( 1e+10, inf ) )" in outputs[0]


def test_a_failed_assertion_names_its_line_and_silences_its_invocation(device, tmp_path, capsys):
    share = load(tmp_path, SHARE, device)
    share(i32(2, 3), grid=1)
    with pytest.raises(vkrun.CheckError) as raised:
        share(i32(2, -3, 4, 0), grid=2)
    [finding] = raised.value.findings
    assert (finding.kind, finding.file, finding.line) == ("assertion", f"{tmp_path}/kernel.mlir", 7)
    assert "(1, 0, 0) and 1 more: 100% of a share must be positive" in finding.message
    assert capsys.readouterr().out == "0 is 2\n1 is 3\n0 is 2\n2 is 4\n"


def test_a_failure_is_not_lost_when_the_log_is_full(device, tmp_path, capsys):
    parts = np.ones(200_000, np.int32)
    parts[-1] = 0
    share = load(tmp_path, SHARE.replace("2, 1, 1", "64, 1, 1"), device)
    with pytest.raises(vkrun.CheckError, match="positive"):
        share(parts, threads=len(parts))


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_failed_assertion_is_status_1(driver, tmp_path, command):
    path = save(tmp_path, SHARE)
    assert support.vkrun(command, path, "--args", "2,3", "--grid", 1).returncode == 0
    result = support.vkrun(command, path, "--args", "2,-3", "--grid", 1)
    assert result.returncode == 1 and "7 | cf.assert" in result.stdout + result.stderr
    assert "0 is 2" in result.stderr and "0 is 2" not in result.stdout


def test_a_function_may_assert_something_of_its_data(device, tmp_path):
    text = """
        func.func @f(%x: tensor<4xi32>, %y: tensor<4xi32>) -> tensor<4xi32> {
          %zero = arith.constant 0 : i32
          %checked = linalg.map ins(%x : tensor<4xi32>) outs(%y : tensor<4xi32>)
              (%a: i32, %b: i32) {
            %fine = arith.cmpi ne, %a, %zero : i32
            cf.assert %fine, "a zero"
            linalg.yield %a : i32
          }
          return %checked : tensor<4xi32>
        }"""
    copy, y = load(tmp_path, text, device), i32(0, 0, 0, 0)
    copy(i32(1, 2, 3, 4), y)
    assert y.tolist() == [1, 2, 3, 4]
    with pytest.raises(vkrun.CheckError, match=r"mlir:7: .*a zero"):
        copy(i32(1, 2, 0, 4), y)


def test_formats_are_read_as_in_c(device, tmp_path, capsys):
    numbers = -1, -2, 15, 0, 255, 15, 4, 7, 9
    names = ", ".join(f"%v{n}" for n in range(len(numbers)))
    lines = [f"%v{n} = arith.constant {number} : i32" for n, number in enumerate(numbers)]
    types = ", ".join(["i32"] * len(numbers))
    lines.append(f'gpu.printf "%hhx %hu %#o %#x %#x %ulanes %*d %d", {names} : {types}')
    load(tmp_path, kernel("", "\n".join(lines)), device)(grid=1)
    assert capsys.readouterr().out == "ff 65534 017 0 0xff 15lanes    7 9"


def test_reading_an_empty_tensor_is_warned_of(device, tmp_path):
    text = """!t = tensor<2x2xf32>
        func.func @f(%a: !t) -> !t {
          %empty = tensor.empty() : !t
          %product = linalg.matmul ins(%a, %a : !t, !t) outs(%empty : !t) -> !t
          return %product : !t
        }"""
    with pytest.warns(vkrun.KernelWarning, match=r"mlir:4: this op reads a tensor\.empty"):
        load(tmp_path, text, device)


def test_diff_fails_if_an_assertion_fails_on_one_device(two_drivers, tmp_path):
    """SwiftShader's subgroups have four lanes. Lavapipe agrees with the reference."""
    body = """%size = gpu.subgroup_size : index
    %four = arith.constant 4 : index
    %is_wide = arith.cmpi ne, %size, %four : index
    cf.assert %is_wide, "too narrow"
    memref.store %size, %out[] : memref<index>"""
    path = save(tmp_path, kernel("%out: memref<index>", body, "8, 1, 1"))
    words = "diff", path, "--reference", "--args", "_", "--grid", "1", "--device", "swiftshader"
    support.assert_fails(support.vkrun(*words), 1, "too narrow", "needs two results")
    result = support.vkrun(*words, "--device", "llvmpipe")
    assert result.returncode == 1 and "too narrow" in result.stderr and "identical" in result.stdout
