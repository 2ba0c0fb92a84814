"""diff and bench."""

import json

import numpy as np
import pytest

import vkrun as library
from tests.support import ADD, SCALE, assert_fails, compiled, glsl, glsl_text, need_module, vkrun

pytestmark = pytest.mark.usefixtures("driver")
ARGS = "--args", "8x8xf32=1", "8x8xf32=iota", "8x8xf32"
FRAGILE = """
layout(local_size_x_id = 0) in;
layout(binding = 0) buffer X { float x[]; };
void main() {
  uint i = gl_GlobalInvocationID.x;
  if (i < x.length()) x[i] *= gl_WorkGroupSize.x == 16 ? 3 : 2; }"""


def written(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_devices_that_agree(two_drivers):
    result = vkrun("diff", ADD, *ARGS)
    assert (result.returncode, "identical" in result.stdout) == (0, True)
    assert_fails(vkrun("diff", ADD, *ARGS, "--device", "0"), 3, "needs two results")


def test_devices_that_differ(two_drivers, tmp_path):
    need_module("matplotlib")
    body = "layout(binding = 0) buffer O { float o[]; }; void main() { o[5] = gl_SubgroupSize; }"
    kernel = written(tmp_path, "k.comp", glsl_text(body, 1, "KHR_shader_subgroup_basic"))
    words = (
        "diff",
        kernel,
        "--args",
        "2x4xf32",
        "--grid",
        "1",
        "--device",
        "llvmpipe",
        "--device",
        "swiftshader",
    )
    result = vkrun(*words, "--plot", tmp_path / "map.png")
    assert (
        result.returncode == 1
        and "1 of 8 elements differ" in result.stdout
        and "[1, 1]" in result.stdout
    )
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    result = vkrun(*words, "--atol", "100")
    assert result.returncode == 0 and "within the tolerance" in result.stdout


def test_a_device_that_cannot_is_reported(two_drivers, tmp_path):
    kernel = written(
        tmp_path,
        "k.comp",
        glsl_text("layout(binding = 0) buffer O { double o; }; void main() { o = 1; }", 1),
    )
    result = vkrun("diff", kernel, "--args", "_", "--device", "llvmpipe", "--device", "swiftshader")
    assert_fails(result, 3, "SwiftShader", "shaderFloat64", "needs two results, not 1")


def test_two_kernels(tmp_path):
    assert (
        vkrun("diff", ADD, written(tmp_path, "same.comp", ADD.read_text()), *ARGS).returncode == 0
    )
    other = written(tmp_path, "other.comp", ADD.read_text().replace("+ b[i]", "- b[i]"))
    result = vkrun("diff", ADD, other, *ARGS, "--json")
    (difference,) = json.loads(result.stdout)["comparisons"][2]["differences"]
    assert (result.returncode, difference["differing"]) == (1, 63)
    assert difference["worst"]["absolute"] == {"error": 126, "index": [7, 7]}


def test_a_sweep_checks_skips_and_ranks(tmp_path):
    kernel = written(tmp_path, "k.comp", glsl_text(FRAGILE, 0))
    words = (
        "bench",
        kernel,
        "--args",
        "4096xf32=1",
        "--threads",
        "4096",
        "--expect",
        "x:2",
        "--repeats",
        "3",
    )
    result = vkrun(*words, "--spec", "0=16,99999,8,64", "--flops", "4096", "--json")
    rows = json.loads(result.stdout)["results"]
    assert result.returncode == 1
    assert {row["spec"]["0"]: row["outcome"] for row in rows} == {
        8: "ok",
        64: "ok",
        16: "wrong",
        99999: "skipped",
    }
    assert rows[0]["median_seconds"] <= rows[1]["median_seconds"]
    assert rows[0]["gb_per_second"] == pytest.approx(8 * rows[0]["gflops"])
    chart = vkrun(*words, "--spec", "0=8,64")
    assert chart.returncode == 0 and ["#" in line for line in chart.stdout.splitlines()] == [
        True,
        True,
    ]


def test_from_python(device):
    x = np.ones(4096, np.float32)
    scale = library.load(compiled(SCALE), device=device)
    measurement = library.bench(scale, x, threads=4096, push={"factor": 2}, repeats=4)
    assert (len(measurement.samples), measurement.nbytes, measurement.gflops) == (
        4,
        2 * x.nbytes,
        None,
    )
    trials = library.sweep(
        glsl(FRAGILE, 0),
        x,
        spec={0: [16, 8, 99999]},
        threads=4096,
        expect={0: 2},
        device=device,
        repeats=1,
    )
    assert [(trial.spec[0], trial.outcome) for trial in trials] == [
        (8, "ok"),
        (16, "wrong"),
        (99999, "skipped"),
    ]
    assert (x == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spec": None}, "spec= takes a dict"),
        ({"spec": {"GROUP": []}}, "no value to try for GROUP"),
        ({"expect": 5}, "expect= takes a dict"),
        ({"expect": {"x": 5}}, "positions of arguments"),
        ({"flops": float("nan")}, "above 0"),
        ({"repeats": 0}, "above 0"),
        ({"threads": 0}, "nothing to time"),
    ],
)
def test_bad_sweeps(driver, options, message):
    good = {"spec": {"GROUP": [8]}, "threads": 8, "push": {"factor": 2}, "repeats": 1}
    with pytest.raises(library.InputError, match=message):
        library.sweep(compiled(SCALE), np.ones(8, np.float32), **good | options)


@pytest.mark.parametrize("values", [lambda: np.array([4, 8]), lambda: (n for n in (4, 8))])
def test_a_sweep_takes_any_iterable(driver, values):
    options = {"threads": 8, "push": {"factor": 2}, "repeats": np.int64(1), "expect": {0: 3}}
    x = np.ones(8, np.float32)
    trials = library.sweep(compiled(SCALE), x, spec={"GROUP": values()}, **options)
    assert [(t.spec["GROUP"], t.reason[:10]) for t in trials] == [(n, "argument 0") for n in (4, 8)]


def test_a_sweep_names_its_combinations(driver):
    words = "bench", SCALE, "--args", "8xf32=1", "--push", "factor=2", "--repeats", "1", "--spec"
    assert '"spec": {"GROUP": 8}' in vkrun(*words, "GROUP=4,8", "--json").stdout
    assert_fails(vkrun(*words, "GROUP=4,0"), 2, "GROUP=0: ")


def test_a_case_is_timed_though_one_of_its_launches_is_empty(driver, tmp_path):
    text = f"""version = 1
        kernel = "{SCALE}"
        args = ["8xf32=1"]
        push = ["factor=2"]
        expect = ["x:2"]
        [[launch]]
        grid = 0
        [[launch]]
        grid = 1"""
    result = vkrun("bench", written(tmp_path, "two.vkrun.toml", text), "--repeats", "1")
    assert (result.returncode, result.stdout[:6]) == (0, "median"), result.stderr


def test_inputs_are_restored_before_each_timed_launch(device, monkeypatch):
    from vkrun.devtools.timing import measurements

    seen, restore = [], measurements.DeviceCopies.restore
    monkeypatch.setattr(
        measurements.DeviceCopies,
        "restore",
        lambda self: (seen.append(self.read(2)[0]), restore(self)),
    )
    x = np.ones(64, np.float32)
    library.bench(library.load(compiled(ADD), device=device), x, x, x, grid=1, repeats=5)
    assert seen[0] == 1 and len(seen) > 5 and set(seen[1:]) == {2}


STRIDING = """
layout(local_size_x_id = 0) in;
layout(binding = 0) buffer X { float x[]; };
void main() {
  for (uint i = gl_GlobalInvocationID.x; i < x.length(); i += gl_WorkGroupSize.x) x[i] *= 2; }"""


def test_a_sweep_on_a_fixed_grid_ranks_only_equal_work(tmp_path):
    launch = "--grid", 1, "--repeats", 1, "--json", "--push", "factor=2", "--spec", "GROUP=8,64"
    result = vkrun("bench", SCALE, "--args", "64xf32=1", *launch)
    assert_fails(result, 1, "GROUP=8: wrong", "grid is fixed")
    assert [x["outcome"] for x in json.loads(result.stdout)["results"]] == ["ok", "wrong"]
    assert_fails(vkrun("bench", SCALE, "--args", "64xf32", *launch), 2, "cannot show whether")

    x, options = np.ones(64, np.float32), {"grid": 1, "repeats": 1}
    trials = library.sweep(SCALE, x, spec={"GROUP": [8, 64]}, push={"factor": 2}, **options)
    assert [(x.spec["GROUP"], x.outcome) for x in trials] == [(64, "ok"), (8, "wrong")]
    trials = library.sweep(glsl(STRIDING, 0), x, spec={0: [8, 64]}, **options)
    assert [each.outcome for each in trials] == ["ok", "ok"]


def test_a_sweep_does_not_rank_a_workgroup_that_takes_fewer_elements():
    code = glsl("""layout(constant_id = 0) const uint COUNT = 1;
        layout(constant_id = 1) const float FACTOR = 2;
        layout(binding = 0) buffer X { float x[]; };
        void main() { for (uint i = 0; i < COUNT; i++) x[i] *= FACTOR; }""")
    spec = {"COUNT": [1, 4], "FACTOR": [2, 3]}
    trials = library.sweep(code, np.ones(4, np.float32), spec=spec, grid=1, repeats=1)
    assert [(x.spec["COUNT"], x.outcome) for x in trials] == [(4, "ok")] * 2 + [(1, "wrong")] * 2


def test_bench_fails_on_a_failed_assertion(tmp_path):
    need_module("xdsl")
    text = """func.func @f(%x: memref<i1>) {
      %holds = memref.load %x[] : memref<i1>
      cf.assert %holds, "it is false"
      return
    }"""
    with pytest.raises(library.CheckError, match="it is false"):
        library.bench(library.load(written(tmp_path, "f.mlir", text)), np.array(False), repeats=1)
