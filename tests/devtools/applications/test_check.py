"""`vkrun check -- COMMAND`."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests import support
from tests.devtools.applications.hosting import BODY_LINE, KERNELS, A, host, line, report, under
from tests.devtools.applications.test_capture import EVERYTHING, OUTPUTS
from tests.docs import pages

pytestmark = [pytest.mark.usefixtures("with_host"), pytest.mark.slow]
FAULTS = {
    "racing": "race",
    "overrun": "out_of_bounds",
    "unset": "uninitialised",
    "uneven": "divergent_barrier",
    "root": "nan",
}
ORDERED = [
    "plus:ab barrier:b mirror:bc",
    "plus:ab barrier:B mirror:bc",  # The same memory.
    "plus:ab barrier2 mirror:bc",
    "plus:ab barrier:b:1:1 half:bc:0:1",  # On the half that is read.
    "plus:bc order plus:ab",  # After a read.
    "plus:ab set_event plus:ad wait_event mirror:bc",
    "plus:ab submit wait:fence mirror:bc",
    "plus:ab signals submit wait:semaphore mirror:bc",
    "plus:ab signals submit waits mirror:bc",
    "plus:ac copy:cd plus:cb",
    "[ plus:ab barrier ] mirror:bc",
    "plus:ac plus:ab",
    "part:ab:0:1 part:ab:32:1",  # These bind the same range, and touch different bytes.
    "stripe:ab:0:1 stripe:ab:1:1",
    "part:ab:0:1 half:bc:32:1",
    "count:ab count:ab",
    "point:ca plus:ad linked:cb",
    "filter:shift:2:1",
]
# Each script, with the kind of access of its later dispatch and of its earlier one.
UNORDERED = {
    "plus:ab mirror:bc": ("read", "write"),
    "plus:ab barrier:d half:Bc:0:1": ("read", "write"),
    "part:ab:32:1 barrier:b:1:1 half:bc:32:1": ("read", "write"),
    "stripe:ab:0:1 order mirror:bc": ("read", "write"),
    "fill:b:0 fill:d:0 plus:db:0 part:db:0:1": ("write", "write"),
    "mirror:bc plus:ab": ("write", "read"),
    "count:ab submit plus:bc": ("read", "atomic"),
    "set_event size:ab wait_event mirror:bc": ("read", "write"),
    "size:ac:1 barrier2 lanes:ab:0:c": ("read", "write"),  # The barrier does not cover the grid.
    "[ census:ab ] mirror:bc": ("read", "write"),
    "pointers:ab mirror:bc": ("read", "write"),
    "point:cd plus:ad linked:cb": ("read", "write"),
    "filter:shift:2:0": ("write", "write"),
}


def joined(scripts):
    return " ".join(f"{each} submit wait" for each in scripts)


def test_a_right_program_is_clean(on_each_driver):
    checked = report("check", "--jobs", 2, *host(EVERYTHING))
    assert (checked["checked"], checked["findings"], checked["ok"]) == (len(OUTPUTS), [], True)


def test_each_fault_has_its_kernel_dispatch_line_and_case():
    script = joined(f"plus:ab:0 barrier {kernel}:bc:2 barrier {kernel}:bc:2" for kernel in FAULTS)
    found = report("check", "--nan", *host(script), status=1)["findings"]
    keys = "kernel", "kind", "dispatch", "dispatches", "file", "line"
    assert sorted({tuple(x[key] for key in keys) for x in found}, key=lambda x: x[2]) == [
        (kernel, kind, 3 * n + 2, 2, f"{kernel}.comp", BODY_LINE)
        for n, (kernel, kind) in enumerate(FAULTS.items())
    ]
    for kind, case in {each["kind"]: each["case"] for each in found}.items():
        again = json.loads(support.cli("check", case, "--nan", "--json", status=1).stdout)
        assert {each["kind"] for each in again["findings"]} == {kind}
    assert len(os.listdir("tmp")) == 1


def test_the_programs_own_features_decide_and_its_cases_keep_them(monkeypatch):
    monkeypatch.setenv("HOST_ROBUST", "1")
    assert report("check", *host("overrun:ab:2 submit wait"))["findings"] == []
    under("capture", "cases", *host("overrun:ab:2 submit wait"))
    [case] = Path("cases").glob("*.toml")
    support.cli("check", case)
    case.write_text(case.read_text().replace("robust = true", ""))
    support.cli("check", case, status=1)


def test_the_example_of_the_docs(unvalidated):
    command, expected = pages.report_in(pages.section_of_findings("missing_barrier"))
    _, *words = command.split()
    assert pages.matches(expected, "\n".join(under(*words, status=1).stdout.split("\n")[:2]))
    under(*command.replace(" mirror", " barrier mirror").split()[1:])


def test_the_program_goes_on_after_a_finding_and_that_outlives_it():
    script = f"racing:wc submit wait plus:ab:3 submit wait print:b raise:{signal.SIGSEGV:d}"
    shown = under("check", "--cases", "kept", *host(script), status=1).stdout
    assert shown.startswith(f"{line(A + 3)}dispatch 1 (racing):\n  racing.comp:{BODY_LINE}: race")
    assert KERNELS["racing"] in shown and "kept/000001-racing.vkrun.toml" in shown
    support.cli("check", "kept/000001-racing.vkrun.toml", status=1)


def test_what_is_ordered_or_apart_lacks_no_barrier(unvalidated):
    assert report("check", *host(joined(ORDERED)))["findings"] == []


def test_each_missing_barrier_is_found_with_both_dispatches(on_each_driver, unvalidated):
    found = report("check", *host(joined(UNORDERED)), status=1)["findings"]
    assert {each["kind"] for each in found} == {"missing_barrier"}
    assert [
        (x["other"]["dispatch"], x["dispatch"], x["access"], x["other"]["access"]) for x in found
    ] == [(2 * n + 1, 2 * n + 2, *kinds) for n, kinds in enumerate(UNORDERED.values())]
    assert [x["bytes"] for x in found] == [
        256,
        128,
        128,
        128,
        128,
        256,
        4,
        12,
        12,
        256,
        256,
        256,
        256,
    ]
    first, earlier = found[0], found[0]["other"]
    assert (first["kernel"], first["file"], first["line"]) == ("mirror", "mirror.comp", BODY_LINE)
    assert (earlier["kernel"], earlier["file"], earlier["line"]) == ("plus", "plus.comp", BODY_LINE)
    assert Path(first["case"]).exists() and Path(earlier["case"]).exists()


def test_only_a_semaphore_or_the_host_orders_two_queues(unvalidated, simulate):
    simulate("nvidia", SIM_QUEUES=2)
    scripts = [
        "queue:0 plus:ab signals submit queue:1 waits mirror:bc",
        "queue:0 plus:ab submit wait:fence queue:1 mirror:bc",
        "queue:0 plus:ab barrier submit queue:1 barrier mirror:bc",
    ]
    [found] = report("check", *host(joined(scripts)), status=1)["findings"]
    assert (found["kind"], found["dispatch"], found["other"]["dispatch"]) == (
        "missing_barrier",
        6,
        5,
    )


def test_each_kernel_is_compiled_once(simulate):
    simulate("amd", SIM_LOG="log")
    script = joined(f"plus:ab:{n} barrier mirror:bc barrier" for n in range(10))
    assert report("check", *host(script))["checked"] == 20
    assert Path("log").read_text().count("shader ") == 2 + 2  # By the program, and with checks.


def test_what_cannot_be_checked_is_named_and_costs_only_itself(on_swiftshader):
    script = "racing:ab barrier endless:ac submit wait"
    checked = report("check", "--timeout", 2, *host(script), status=1)
    assert {each["kernel"] for each in checked["findings"]} == {"racing"}
    assert "dispatch 2 (endless): it took over 2 s: raise --timeout" in checked["unchecked"]
    unchecked = report("check", *host("plus:ab barrier offset submit wait"), status=3)
    assert not unchecked["ok"] and "dispatch 2 (plus)" in unchecked["unchecked"][0]
