"""The sanitizer from the command line, Python, host programs and pytest."""

import json
import os
import sys
import textwrap

import numpy as np
import pytest

import vkrun
from tests import support
from tests.instruments.sanitizer.kernels import A, write_kernel
from tests.kernel_files import write
from tests.support import cli
from vkrun.runtime.launch.instrumentation import InstrumentedSubmit

pytestmark = pytest.mark.slow

STORE = """
    OpCapability Shader
    OpMemoryModel Logical GLSL450
    OpEntryPoint GLCompute %main "main"
    OpExecutionMode %main LocalSize 1 1 1
    OpDecorate %block Block
    OpMemberDecorate %block 0 Offset 0
    OpDecorate %o DescriptorSet 0
    OpDecorate %o Binding 0
    %void = OpTypeVoid
    %signature = OpTypeFunction %void
    %uint = OpTypeInt 32 0
    %int = OpTypeInt 32 1
    %zero = OpConstant %uint 0
    %seven = OpConstant %uint 7
    %block = OpTypeStruct %uint
    %block_pointer = OpTypePointer StorageBuffer %block
    %uint_pointer = OpTypePointer StorageBuffer %uint
    %o = OpVariable %block_pointer StorageBuffer
    %main = OpFunction %void None %signature
    %entry = OpLabel
    %target = OpAccessChain %uint_pointer %o %zero
    OpStore %target %seven
    OpReturn
    OpFunctionEnd
"""


@pytest.mark.parametrize(
    ("right", "wrong", "says"),
    [
        ("OpTypeInt 32 1", "OpTypeInt 64 1", "Int64"),
        ("OpConstant %uint 7", "OpConstant %int 7", "OpStore"),
        ("%target %seven", "%target %eight", "not been defined"),
    ],
)
def test_an_invalid_module_is_a_finding(right, wrong, says):
    support.tool("spirv-val")
    words = "--args", "1xu32", "--grid", 1, "--json"
    cli("check", write("valid.spvasm", STORE), *words, "--expect", "0:7")
    result = cli("check", write("invalid.spvasm", STORE.replace(right, wrong)), *words, status=1)
    [finding] = json.loads(result.stdout)["findings"]
    assert finding["kind"] == "invalid" and says in finding["message"]


def test_the_report_shows_each_line_once():
    line = "int unset; o[i] = a[i + 1] + unset;"
    result = cli("check", write_kernel(line), "--args", "64xi32", "64xi32", status=1)
    first, second, shown = result.stdout.splitlines()
    assert "k.comp:10: " in first and "k.comp:10: " in second and shown == f"    10 | {line}"


def test_a_graph_is_checked():
    with vkrun.Device(check=True) as device:
        a, o = device.buffer(A), device.buffer(0 * A)
        with device.record() as graph:
            vkrun.load(swap("racy.comp", ""), device=device)(a, o, grid=2)
        with pytest.raises(vkrun.CheckError, match="race"):
            graph()


def test_nans_in_python_and_a_bad_setting():
    with vkrun.Device(check="nan") as device, pytest.raises(vkrun.CheckError, match="sqrt of -1"):
        kernel = vkrun.load(write_kernel("o[i] = sqrt(a[i]);", element="float"), device=device)
        kernel(-np.ones(64, np.float32), np.zeros(64, np.float32), grid=1)
    with pytest.raises(vkrun.InputError, match="0, 1, nan"):
        vkrun.Device(check="yes")


def test_lowered_mlir_has_a_line_for_its_barrier():
    support.tool("mlir-opt-22")
    divergent = "%is = arith.cmpi eq, %x, %c0 : index\nscf.if %is {\ngpu.barrier\n}"
    kernel = write("k.mlir", textwrap.dedent(HOST_PROGRAM).replace("HOLE", divergent))
    cli(kernel, env={"VKRUN_CHECK": "1"}, status=1, says=["k.mlir:14: divergent barrier"])


def swap(name, barrier):
    """A kernel that swaps neighbours. The CPU drivers get it right even without its barrier."""
    return write_kernel(f"s[t] = a[i]; {barrier} o[i] = s[t ^ 1];", "shared int s[64];", name=name)


def python(*words, **variables):
    return support.run([sys.executable, *words], env=variables)


@pytest.mark.parametrize("memory", ["host", "device"])
def test_a_checking_device_raises(memory):
    """The error holds the findings, and the device then runs a correct kernel exactly once."""
    with vkrun.Device(check=True) as device:
        place = device.buffer if memory == "device" else np.copy
        with pytest.raises(vkrun.CheckError, match=r"racy\.comp:10") as caught:
            vkrun.load(swap("racy.comp", ""), device=device)(place(A), place(0 * A), grid=2)
            device.synchronize()
        assert isinstance(caught.value, vkrun.Error) and caught.value.exit_status == 1
        assert "race" in [finding.kind for finding in caught.value.findings]

        total = place(A)
        vkrun.load(write_kernel("o[i] += a[i];"), device=device)(place(A), total, grid=2)
        assert ((total.numpy() if memory == "device" else total) == 2 * A).all()


def test_the_variable_checks_a_python_program():
    """VKRUN_CHECK=1 reaches the default device of a program that knows nothing of it."""
    script = write(
        "host.py",
        """
        import sys, numpy as np, vkrun
        vkrun.load(sys.argv[1])(np.arange(128, dtype=np.int32), np.zeros(128, np.int32), grid=2)
    """,
    )
    assert python(script, swap("racy.comp", "")).returncode == 0
    assert python(script, swap("sound.comp", "barrier();"), VKRUN_CHECK="1").returncode == 0
    done = python(script, "racy.comp", VKRUN_CHECK="1")
    assert done.returncode == 1 and "CheckError" in done.stderr, done.stderr


def test_the_variable_checks_a_run():
    """VKRUN_CHECK=1 makes a finding status 1 under `vkrun run`, and VKRUN_CHECK=0 does not."""
    words = "run", swap("racy.comp", ""), "--args", "128xi32=iota", "128xi32", "--grid", 2
    cli(*words, env={"VKRUN_CHECK": "0"})
    cli(*words, env={"VKRUN_CHECK": "1"}, status=1, says=["race"])


HOST_PROGRAM = """
    func.func @main() {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      %o = memref.alloc() : memref<4xi32>
      gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
                 threads(%x, %y, %z) in (%sx = %c4, %sy = %c1, %sz = %c1) {
        %id = arith.index_cast %x : index to i32
        %base = arith.constant 700 : i32
        %value = arith.addi %id, %base : i32
        memref.store %value, %o[%x] : memref<4xi32>
        HOLE
        gpu.terminator
      }
      %first = memref.load %o[%c0] : memref<4xi32>
      vector.print %first : i32
      return
    }
"""


def test_the_variable_checks_a_host_program():
    """A race in a launch ends an MLIR host program with status 1. A clean one prints as before."""
    support.tool("mlir-opt-22")
    sound = write("sound.mlir", HOST_PROGRAM.replace("HOLE", ""))
    racy = write(
        "racy.mlir", HOST_PROGRAM.replace("HOLE", "memref.store %value, %o[%c0] : memref<4xi32>")
    )
    cli(racy)
    assert cli(sound, env={"VKRUN_CHECK": "1"}).stdout.split() == ["700"]
    cli(racy, env={"VKRUN_CHECK": "1"}, status=1, says=["race"])


def test_a_terminal_sees_that_a_long_check_goes_on(monkeypatch):
    """The launch waits for the first line of progress."""
    reader, writer = os.openpty()
    with open(writer, "w") as terminal, vkrun.Device(check=True) as device:
        monkeypatch.setattr(sys, "stderr", terminal)
        shown, run = [], InstrumentedSubmit.run

        def slowly(*arguments):
            shown.append(os.read(reader, 1000))
            run(*arguments)

        monkeypatch.setattr(InstrumentedSubmit, "run", slowly)
        vkrun.load(swap("sound.comp", "barrier();"), device=device)(A, 0 * A, grid=2)
        assert b"compiling and checking 1 kernel: " in shown[0]
        assert os.read(reader, 1000).endswith(b"\r\x1b[K")
    os.close(reader)


def test_pytest_checks_fixtures_and_case_files():
    """With --vk-check, only the tests of the racy kernel fail."""
    for name, barrier in ("racy", ""), ("sound", "barrier();"):
        swap(f"{name}.comp", barrier)
        write(
            f"{name}.vkrun.toml",
            f"""
            version = 1
            kernel = "{name}.comp"
            args = ["128xi32=iota", "128xi32"]
            grid = 2
            expect = {{ o = {(np.arange(128) ^ 1).tolist()} }}
        """,
        )
    write(
        "test_swap.py",
        """
        import numpy as np, pytest, vkrun

        @pytest.mark.parametrize("name", ["racy", "sound"])
        def test_swap(vk_device, name):
            a = np.arange(128, dtype=np.int32)
            vkrun.load(f"{name}.comp", device=vk_device)(a, 0 * a, grid=2)
    """,
    )
    words = "-m", "pytest", "-q", "-rf", "--vk-device", "0"
    assert "4 passed" in python(*words).stdout
    done = python(*words, "--vk-check")
    assert "2 failed, 2 passed" in done.stdout, done.stdout + done.stderr
    assert all("racy" in line for line in done.stdout.splitlines() if line.startswith("FAILED"))


def test_a_check_that_skips_something_does_not_pass():
    """The copy is too large to be followed."""
    text = support.glsl_text(
        """struct Row { int x[2000]; };
    layout(binding = 0) buffer X { Row from, to; }; void main() { to = from; }""",
        1,
    )
    kernel = write("copy.comp", text)
    report = json.loads(cli("check", kernel, "--args", "_", "--json", status=3).stdout)
    assert (report["ok"], report["findings"]) == (False, [])
    assert "more than 1,024 numbers" in report["unchecked"][0]
    with pytest.raises(vkrun.UnsupportedError, match="not all was checked"):
        vkrun.load(kernel, device=vkrun.Device(check=True))(np.zeros(4000, "i4"), grid=1)
