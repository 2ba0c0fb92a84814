"""Reading the manual, and following its examples. In expected output, ... stands for any text."""

import os
import re
import sys
from pathlib import Path

from tests.support import ROOT, run

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# Their examples need PyTorch, so `tests/exporters` runs them.
WITH_EXTRAS = EXPORTERS, MODEL_TUTORIAL = (
    DOCS / "reference/exporters.md",
    DOCS / "tutorials/model.md",
)
FINDINGS = (DOCS / "reference/findings.md").read_text()


def blocks(language, page):
    return re.findall(f"(?ms)^```{language}\n(.*?)^```", page.read_text())


def matches(expected, found):
    return re.fullmatch(re.escape(expected).replace(r"\.\.\.", ".*"), found, re.DOTALL)


def section_of_findings(kind):
    return re.search(rf"(?ms)^## {kind}\n(.*?)(^## |\Z)", FINDINGS)[1]


def report_in(section):
    """The command, and the start of what it prints."""
    return re.search(r"(?ms)^\$ (.*?)\n(.*?)\n```", section).groups()


def run_session(text, folder):
    """Type each command as a reader would: with no layer, and with lavapipe alone but for `diff`.

    Each must succeed, unless it shows an error, or the next one shows its status.
    """
    drivers = os.environ["VK_ICD_FILENAMES"].split(":")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    examples = r"(?ms)^\$ (.*?)\n(.*?)(?:^\$ echo \$\?\n(\d+)\n)?(?=^\$ |\Z)"
    for command, expected, status in re.findall(examples, text):
        offered = ":".join(x for x in drivers if "lvp" in x or "vkrun diff" in command)
        settings = {"PATH": path, "VK_ICD_FILENAMES": offered, "VK_INSTANCE_LAYERS": None}
        result = run(["bash", "-c", f"exec 2>&1; {command}"], cwd=folder, env=settings)
        assert matches(expected, result.stdout), f"$ {command}\n{result.stdout}"
        if "vkrun: error" in expected:
            assert result.returncode, command
        else:
            assert result.returncode == int(status or 0), command


def follow_tutorial(page, folder):
    """A block after a line that ends in "`NAME`:" is that file, or a change to it."""
    steps = r"(?ms)(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```"
    for name, language, text in re.findall(steps, page.read_text()):
        if language == "console":
            run_session(text, folder)
        elif language == "diff":
            for hunk in text.split("@@\n"):
                lines, source = hunk.splitlines(keepends=True), (folder / name).read_text()
                old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
                assert source.count(old) == 1
                (folder / name).write_text(source.replace(old, new))
        elif language != "sh":  # Those install things.
            (folder / name).write_text(text)
