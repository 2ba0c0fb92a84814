"""Every example in the docs runs."""

import re
import sys

import pytest

from tests.docs import pages
from tests.docs.pages import FINDINGS, matches, report_in, section_of_findings
from tests.support import ROOT, need_module, run, tool, vkrun

OWN_PAGES = [page for page in pages.PAGES if page not in pages.WITH_EXTRAS]
TUTORIALS = [page for page in OWN_PAGES if page.parent.name == "tutorials"]


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in OWN_PAGES
        for number, text in enumerate(pages.blocks(language, page))
        if page not in TUTORIALS
    ]


@pytest.fixture
def clone(tmp_path, two_drivers):
    tool("mlir-opt-22")
    need_module("kp")
    for name in "shaders", "runtime_c", "tests", "examples":
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


@pytest.mark.parametrize("text", blocks("console"))
def test_commands(clone, text):
    pages.run_session(text, clone)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_in_an_empty_folder(two_drivers, tmp_path, page):
    tool("mlir-opt-22")
    need_module("wgpu")
    pages.follow_tutorial(page, tmp_path)


@pytest.mark.parametrize("kind", re.findall(r"(?m)^## (?!missing_barrier)(\w+)", FINDINGS))
def test_each_finding_and_its_repair(clone, kind):
    if kind == "loop_limit" and "LLVM 15" not in vkrun("devices").stdout:
        pytest.skip("only lavapipe 22.3 cuts loops short")
    section = section_of_findings(kind)
    (command, expected), lines = report_in(section), re.search(r"(?s)```diff\n(.*?)```", section)[1]
    _, *words = command.split()
    head = re.search(r"(?s)```glsl\n(.*?)```", FINDINGS)[1] * words[1].endswith(".comp")
    for other, status in ("+", 1), ("-", 0):
        kept = (line[1:] for line in lines.splitlines(keepends=True) if line[0] != other)
        (clone / words[1]).write_text(head + "".join(kept))
        result = vkrun(*words, cwd=clone)
        assert result.returncode == status, result
        assert not status or matches(expected, result.stdout.partition("\n")[0]), result.stdout


@pytest.mark.parametrize("text", blocks("python"))
def test_python(clone, text):
    (clone / "example.py").write_text(text)
    runner = ["-m", "pytest", "-p", "no:hypothesispytest"] if "def test_" in text else []
    result = run([sys.executable, *runner, "example.py"], cwd=clone)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("text", blocks("toml"))
def test_case_files(clone, text):
    (clone / "example.vkrun.toml").write_text(text)
    result = vkrun("test", "example.vkrun.toml", cwd=clone)
    assert result.returncode == 0, result.stdout
