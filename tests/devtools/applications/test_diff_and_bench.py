"""`vkrun diff -- COMMAND` and `vkrun bench -- COMMAND`."""

import json
import os
from pathlib import Path

import pytest

from tests import support
from tests.devtools.applications.hosting import host, report, under
from tests.devtools.applications.test_capture import EVERYTHING, OUTPUTS

pytestmark = pytest.mark.usefixtures("with_host")


def test_drivers_that_agree(on_swiftshader):
    said = f"of {len(OUTPUTS)} dispatches, {len(OUTPUTS)} agree, 0 differ, and 0 could not run"
    assert said in under("diff", *host(EVERYTHING)).stdout


def test_the_first_dispatch_that_differs_is_named(on_swiftshader):
    """The two drivers have subgroups of 4 and of 8."""
    script = "plus:ab barrier lanes:bc barrier census:cd barrier lanes:bc submit wait"
    [run] = report("diff", *host(script), status=1)["runs"]
    assert (run["first"]["dispatch"], run["first"]["kernel"]) == (2, "lanes")
    assert (run["agreeing"], run["differing"]) == (1, 3) and "llvmpipe" in run["device"]
    assert run["first"]["differences"][0]["examples"][0] == {
        "index": [0],
        "actual": "9",
        "expected": "5",
    }
    support.cli("test", run["first"]["case"], "--device", "llvmpipe", status=1)


def test_what_cannot_run_on_the_other_device_is_counted(two_drivers):
    Path("plus.spv").write_bytes(support.glsl(
        "layout(binding = 1) buffer Y { double y; }; void main() { y = 2; }"
    ))  # fmt: skip
    env = {"HOST_DEVICE": "llvmpipe", "VK_INSTANCE_LAYERS": None}
    shown = under("diff", *host("plus:ab:1:1 mirror:ac submit wait"), env=env, status=3).stdout
    assert "1 agree, 0 differ, and 1 could not run\n  dispatch 1 (plus)" in shown
    assert "shaderFloat64" in shown


def test_one_device_has_nothing_to_compare_with():
    env = {"VK_ICD_FILENAMES": os.environ["VK_ICD_FILENAMES"].split(":")[0]}
    under("diff", *host("plus:ab submit wait"), env=env, status=3, says=["no other device"])


def test_kernels_are_listed_by_device_time_and_traced(on_each_driver):
    """The heavy kernel does a million times the work of the other."""
    # Validation layers before 2024 deadlock on a secondary's queries if those are in flight twice.
    light = (
        "[ plus:ab barrier ] ]again submit wait plus:ab barrier repeat barrier submit again wait "
    )
    script = light + "heavy:ac:20000:100 barrier " * 3 + "submit wait"
    listed = report("bench", "--trace", "trace.json", *host(script))["kernels"]
    assert [(x["kernel"], x["dispatches"]) for x in listed] == [("heavy", 3), ("plus", 6)]
    heavy = listed[0]
    events = [
        x for x in json.loads(Path("trace.json").read_text())["traceEvents"] if x["ph"] == "X"
    ]
    assert [(x["args"]["dispatch"], x["name"]) for x in events] == list(
        enumerate(["plus"] * 6 + ["heavy"] * 3, 1)
    )
    assert [x["ts"] for x in events] == sorted(x["ts"] for x in events) and events[0]["ts"] >= 0
    assert heavy["first_us"] == pytest.approx(events[6]["dur"], abs=0.01)
    assert heavy["others_us"] == pytest.approx(events[7]["dur"] + events[8]["dur"], abs=0.01)
    assert 1e3 < heavy["median_us"] < 1e8  # So the unit is right.


@pytest.mark.parametrize("profile", ["nvidia", "mali"])
def test_timing_adds_no_copy_of_the_programs_memory(simulate, profile):
    """It has more dispatches than one pool has timestamps for."""
    simulate(profile, SIM_LOG="log")
    script = "usage:once " + ("plus:wb " + "barrier repeat " * 599 + "submit wait reset ") * 3
    table = under("bench", *host(script + "mirror:ab submit wait")).stdout.splitlines()
    assert sorted((row.split()[-1], row.split()[0]) for row in table[1:]) == [
        ("mirror", "1"),
        ("plus", "1,800"),
    ]
    assert "copy " not in Path("log").read_text()
