"""Every example in the docs runs. In expected output, ... stands for any text."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, need_module, run, tool, vkrun

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FINDINGS = (ROOT / "docs/findings.md").read_text()
WITH_EXTRAS = "exporters.md"  # Its examples need PyTorch, so `tests/exporters` runs them.


def blocks(language, pages=None):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in pages or (each for each in PAGES if each.name != WITH_EXTRAS)
        for number, text in enumerate(
            re.findall(f"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


def matches(expected, found):
    return re.fullmatch(re.escape(expected).replace(r"\.\.\.", ".*"), found)


def section_of_findings(kind):
    return re.search(rf"(?ms)^## {kind}\n(.*?)(^## |\Z)", FINDINGS)[1]


def report_in(section):
    """The command, and the start of what it prints."""
    return re.search(r"(?ms)^\$ (.*?)\n(.*?)\n```", section).groups()


@pytest.fixture
def clone(tmp_path, two_drivers):
    tool("mlir-opt-22")
    need_module("kp")
    for name in "shaders", "runtime_c", "tests":
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


@pytest.mark.parametrize("text", blocks("console"))
def test_commands(clone, text):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for example in re.split(r"(?m)^\$ ", text)[1:]:
        command, _, expected = example.partition("\n")
        result = run(["bash", "-c", command], cwd=clone, env={"PATH": path})
        assert matches(expected, result.stdout), result
        assert result.returncode == ("out-of-bounds" in expected), result.stderr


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
