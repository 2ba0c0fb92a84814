"""`vkrun capture` on each way in which a program can dispatch."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import simulated_gpu, support
from tests.devtools.applications.hosting import (
    HERE,
    A,
    assert_replays,
    case_paths,
    expected_words,
    host,
    line,
    report,
    under,
    words_of,
)
from vkrun.cases import casefile

pytestmark = [pytest.mark.usefixtures("with_host"), pytest.mark.slow]
MIRRORED = (A + 5).reshape(2, 32)[:, ::-1].ravel()
PICTURE = (A + 0x04030201).astype("<u4").view("u1").reshape(8, 8, 4)
SHIFTED = np.roll(PICTURE, -1, axis=1)[..., [2, 1, 0, 3]].copy().view("<u4").ravel()
# Each script, with what each of its dispatches leaves in Y.
SCRIPTS = {
    "chain": ("plus:ab:5 barrier mirror:bc barrier2 plus:cb:7", [A + 5, MIRRORED, MIRRORED + 7]),
    "in place": ("plus:ab:1 barrier plus:bb:2", [A + 1, A + 3]),
    "two buffers on one memory": ("plus:ab:1 barrier plus:bB:4", [A + 1, A + 5]),
    "device-local": ("plus:av:2 barrier plus:vb:3", [A + 2, A + 5]),
    "a copy between": ("plus:ac:1 copy:cd plus:db:2", [A + 1, A + 3]),
    "template": ("bind:template plus:ab:6", [A + 6]),
    "copied descriptors": ("bind:copied plus:ab:7", [A + 7]),
    "dynamic offsets": ("bind:dynamic plus:wb:3 bind:sets", [A + 3 * 64 + 3]),
    "indirect": ("fill:b:0 fill:c:0 size:ac:1 barrier plus:ab:4:c", [A < 3, (A + 4) * (A < 32)]),
    "empty grid": ("fill:b:9 plus:ab:1:0", [A * 0 + 9]),
    "pushed pointers": ("pointers:ab:8 barrier pointers:bb:1", [A + 8, A + 9]),
    "a pointer in a buffer": ("point:ca linked:cb:2", [A + 2]),
    "images": (f"plus:ac:{0x04030201} filter:shift", [A + 0x04030201, SHIFTED]),
    "between drawing": ("fill:d:0 plus:db:1 barrier draw repeat", [A * 0 + 1, A + 1]),
    "secondary, run twice": ("fill:b:0 [ plus:bb:3 barrier ] ]again", [A * 0 + 3, A * 0 + 6]),
    "in flight three times": (
        "fill:b:1 close plus:bb:2 barrier submit again again open",
        [A * 0 + n for n in (3, 5, 7)],
    ),
    "input comes after the submit": ("close plus:cb:1 submit fill:c:8 open", [A * 0 + 9]),
    "submitted again": (
        "fill:c:1 usage:plain [ plus:cb:1 ] submit wait:fence fill:c:8 again",
        [A * 0 + 2, A * 0 + 9],
    ),
    "submitted once": (
        "reset usage:once submit2 plus:ab:1 signals submit wait:semaphore plus:bb:1",
        [A + 1, A + 2],
    ),
}
EVERYTHING = " ".join(f"{script} submit wait" for script, _ in SCRIPTS.values())
OUTPUTS = [each for _, outputs in SCRIPTS.values() for each in outputs]


def test_every_dispatch_is_captured_and_replays(on_each_driver):
    said = f"captured {len(OUTPUTS)} of {len(OUTPUTS)} dispatches"
    done = under("capture", "cases", *host(f"{EVERYTHING} print:b"), says=[said])
    assert done.stdout == line(A + 2)
    assert_replays(OUTPUTS)


@pytest.mark.parametrize("profile", simulated_gpu.PROFILES)
def test_the_same_on_a_simulated_gpu(simulate, profile):
    """Mali imports no host memory, so its snapshots come through the socket."""
    simulate(profile, SIM_LOG="log")
    under("capture", "cases", *host(EVERYTHING))
    log = Path("log").read_text()
    assert "invalid" not in log and ("import " in log) == (profile != "mali")
    assert [expected_words(x) for x in case_paths()] == [list(x) for x in OUTPUTS]


@pytest.mark.parametrize("way", ["bind:pushed", "bind:pushed_template", "objects"])
def test_what_needs_an_extension(on_each_driver, way):
    under("capture", "cases", *host(f"{way} plus:ab:1 barrier plus:bc:2 submit wait"))
    assert_replays([A + 1, A + 3])


def test_the_program_may_destroy_what_only_a_snapshot_uses(on_each_driver):
    """The kernel could reach any buffer that has an address, so d is copied too."""
    script = "point:ca linked:cb:2 destroy:d submit wait reset linked:cb:3 submit wait"
    under("capture", "cases", *host(script))
    assert_replays([A + 2, A + 3])


def test_threads_and_two_queues(simulate):
    simulate("nvidia", SIM_QUEUES=2)
    threads = [
        f"thread:queue.{queue}," + f"plus.{name}{name}.1,barrier,submit,wait.fence," * 10 + "order"
        for queue, name in [(0, "b"), (1, "c"), (1, "d")]
    ]
    under("capture", "cases", *host(f"fill:c:100 fill:d:200 {' '.join(threads)} join"))
    firsts = sorted(expected_words(each)[0] for each in case_paths())
    assert firsts == [base + n for base in (0, 100, 200) for n in range(1, 11)]


def test_child_processes_and_a_fork():
    script = (
        "./host plus:ab:1 submit wait fork plus:ab:3 submit wait & ./host plus:ab:2 submit wait"
    )
    under("capture", "cases", "--", "sh", "-c", f"{script}; wait")
    assert sorted(expected_words(each)[0] for each in case_paths()) == [1, 2, 3]


def test_wgpu(on_each_driver):
    support.need_module("wgpu")
    values = (np.arange(256) * 2 + 1) * 3 + 5
    folded = values[:128] + values[:127:-1] * 3
    listed = report("capture", "cases", "--", sys.executable, HERE / "webgpu.py")["cases"]
    # One more is wgpu's own, which validates the indirect grid.
    assert [each["kernel"].partition("#")[0] for each in listed][::3] == ["advance", "fold"]
    assert expected_words(listed[1]["case"]) == list(values)
    assert expected_words(listed[3]["case"]) == list(folded)
    assert "4 passed, 0 failed" in support.cli("test", "cases").stdout


@pytest.mark.parametrize("profile", ["nvidia", "mali"])
def test_wgpu_on_a_simulated_gpu(simulate, profile):
    support.need_module("wgpu")
    simulate(profile)
    checked = report("check", "--", sys.executable, HERE / "webgpu.py")
    assert (checked["checked"], checked["findings"]) == (4, [])


def test_a_capture_stands_alone_and_expects_what_the_program_got(on_swiftshader):
    under("capture", "cases", *host("lanes:ab submit wait"))
    os.rename("cases", "moved")
    os.remove("lanes.spv")
    support.cli("test", "moved", "--device", "swiftshader")
    support.cli("test", "moved", "--device", "llvmpipe", status=1)


def test_unchanged_memory_is_stored_once():
    """Each dispatch may write all of w, and changes 64 words of it."""
    script = "plus:ww:1 barrier plus:wb barrier " * 6 + "submit wait"
    under("capture", "cases", *host(script))
    stored = sum(path.stat().st_size for path in Path("cases").rglob("*") if path.is_file())
    assert 4 << 20 < stored < 6 << 20
    assert expected_words(case_paths()[10]) == [*(A + 6), *range(64, 1 << 20)]
    assert "12 passed, 0 failed" in support.cli("test", "cases").stdout


def test_memory_for_snapshots_is_bounded():
    """Twenty submits fit one after another, and forty readers share one copy."""
    reused = "usage:once " + "plus:ww:1 submit wait " * 20 + "plus:wb barrier " * 40 + "submit wait"
    assert report("capture", "a", "--snapshot-memory", 20, *host(reused))["captured"] == 60
    at_once = "usage:once " + "plus:ww:1 barrier " * 8 + "submit wait print:w"
    limited = "capture", "b", "--snapshot-memory", 20
    done = under(*limited, *host(at_once), status=3, says=["(plus)", "raise --snapshot-memory"])
    assert done.stdout == line(A + 8)
    under("capture", "c", "--snapshot-memory", 20, "--skip", 6, *host(at_once))
    assert [expected_words(each)[0] for each in case_paths("c")] == [7, 8]


def test_filters_choose_by_name_and_then_by_number():
    script = "plus:bb:1 barrier mirror:ac barrier submit " + "again " * 4 + "wait"
    listed = report(
        "capture", "cases", "--kernel", "pl?s", "--skip", 1, "--count", 2, *host(script)
    )
    assert [(x["dispatch"], x["kernel"]) for x in listed["cases"]] == [(3, "plus"), (5, "plus")]
    assert_replays([A * 0 + 2, A * 0 + 3])
    under("capture", "none", "--kernel", "minus", *host(script), status=3, says=["none of the 10"])


def test_what_cannot_be_captured_is_counted_and_named(on_each_driver):
    script = "plus:ab barrier offset submit wait plus:ac"  # The last is never submitted.
    says = "dispatch 2 (plus): its first workgroup", "captured 1 of 2", "1 could not be captured"
    under("capture", "cases", *host(script), status=3, says=says)
    assert "1 passed, 1 failed" in support.cli("test", "cases", status=3).stdout


def test_descriptors_that_change_after_recording_are_never_captured_wrongly(on_each_driver):
    script = "bind:late plus:ab:1 submit wait plus:ab:2 update:ac submit wait print:c"
    done = under("capture", "cases", *host(script), status=3, says=["dispatch 2 (plus)", "updated"])
    assert done.stdout == line(A + 2) and expected_words(case_paths()[0]) == list(A + 1)


def test_the_cap_on_a_capture_stops_it_and_not_the_program():
    script = "plus:ab submit wait plus:wb:2 submit wait plus:ab:3 submit wait print:b"
    says = ["dispatches 2, 3 (plus)", "VKRUN_CAPTURE_LIMIT"]
    done = under(
        "capture", "cases", *host(script), env={"VKRUN_CAPTURE_LIMIT": 1}, status=3, says=says
    )
    assert done.stdout == line(A + 3)


def test_a_second_capture_keeps_the_first_and_a_name_stays_text():
    for n in 1, 2:
        under("capture", "cases", *host(f"plus:ab:{n} submit wait"), env={"HOST_NAME": '../"\x1b'})
    assert sorted(expected_words(each)[0] for each in case_paths()) == [1, 2]


def inputs_of(path):
    [case] = casefile.read_cases(path)
    assert "never finished" in path.read_text()
    texts = [*case.steps[0].args, *case.steps[0].push]
    return words_of(next(each for each in texts if "@" in each), case)


@pytest.mark.parametrize("profile", [None, "mali"])
def test_what_the_program_has_waited_for_survives_its_crash(simulate, profile):
    profile and simulate(profile)
    script = f"plus:ab:1 submit wait:fence close plus:bc:2 submit raise:{signal.SIGKILL:d}"
    says = ["dispatch 2 (plus): the program ended before it had run"]
    under("capture", "cases", *host(script), status=128 + signal.SIGKILL, says=says)
    assert expected_words(case_paths()[0]) == list(A + 1)


def test_a_dispatch_that_hangs_is_saved_with_its_inputs(on_swiftshader):
    script = "plus:ab:3 barrier endless:bc barrier plus:cd submit wait"
    says = "no progress in 1 s", "dispatch 2 (endless) had not finished", "dispatch 3 (plus)"
    under("capture", "cases", "--timeout", 1, *host(script), status=4, says=says)
    assert expected_words(case_paths()[0]) == inputs_of(case_paths()[1]) == list(A + 3)


def test_a_dispatch_that_crashes_the_driver_is_saved_with_its_inputs(on_swiftshader):
    says = ["dispatch 2 (wild) had not finished"]
    script = "plus:ab:3 barrier wild:bc submit wait"
    under("capture", "cases", *host(script), status=128 + signal.SIGSEGV, says=says)
    assert "never finished" in case_paths()[1].read_text()
    done = support.cli("test", "cases", "--device", "swiftshader", status=4, new_process=True)
    assert "1 passed, 1 failed" in done.stdout and "crashed" in done.stdout


@pytest.mark.parametrize("profile", ["nvidia", "mali"])
def test_a_dispatch_that_loses_the_device_is_saved_with_its_inputs(unvalidated, simulate, profile):
    simulate(profile, SIM_LOSE_AT=2)
    script = "plus:ab:3 submit wait mirror:bc barrier plus:cd submit wait"
    says = "dispatch 2 (mirror) had not finished when the device was lost", "dispatch 3 (plus)"
    under("capture", "cases", *host(script), status=99, says=says)
    assert expected_words(case_paths()[0]) == inputs_of(case_paths()[1]) == list(A + 3)
