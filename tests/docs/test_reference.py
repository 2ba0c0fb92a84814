"""The reference names all that the product has, and nothing else."""

import re

import pytest

from tests.docs.pages import DOCS, PAGES
from tests.support import ROOT, cli
from tools import generate_api
from vkrun.cli import COMMANDS

CLI = (DOCS / "reference/cli.md").read_text()
APPLICATIONS = (DOCS / "reference/applications.md").read_text()
FLAG = r"(?<![\w-])--?[A-Za-z][\w-]*"


def assert_lists_the_flags(page, command, *dashes):
    rows = re.findall(r"(?m)^\| (`-.*?`) \| (.*?) \|", page)
    own = " ".join(flags for flags, commands in rows if command in commands.split(", "))
    helped = re.findall(r"(?m)^  (-.*?)(?:  |$)", cli(command, "--help", *dashes).stdout)
    assert {"-h", "--help", *re.findall(FLAG, own)} == {*re.findall(FLAG, " ".join(helped))}


def test_the_commands():
    assert {*re.findall(r"(?m)^\| `vkrun (\w+)", CLI)} == {*COMMANDS}


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"capture"}))
def test_the_flags_for_a_kernel(command):
    assert_lists_the_flags(CLI, command)


@pytest.mark.parametrize("command", ["capture", "check", "diff", "bench"])
def test_the_flags_for_an_application(command):
    assert_lists_the_flags(APPLICATIONS, command, "--")


def test_the_variables():
    paths = *(ROOT / "vkrun").rglob("*.py"), *(ROOT / "runtime_c").rglob("*.c")
    read = {name for x in paths for name in re.findall(r'"(VKRUN_[A-Z_]+)"', x.read_text())}
    private = {"VKRUN_LAYER_SOCKET", "VKRUN_NO_LAYER", "VKRUN_STOPS_INCLUDING"}  # Not settings.
    assert {*re.findall(r"VKRUN_[A-Z_]+", CLI)} == read - private


def test_the_python_api():
    assert generate_api.PAGE.read_text("utf-8") == generate_api.page()


def test_an_undocumented_argument_is_refused():
    def scale(x, factor):
        """Scale.

        Args:
            x: The array.
        """

    with pytest.raises(ValueError, match="each argument"):
        generate_api.entry("scale", scale)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"], ids=lambda x: x.name
)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_readme_leads_to_every_page():
    linked = {ROOT / x for x in re.findall(r"\]\((docs/[^)#]*)", PAGES[0].read_text())}
    assert {*PAGES[1:]} <= linked
