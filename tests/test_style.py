"""The rules of the source that neither ruff nor import-linter can state."""

import ast
import re
from collections import Counter

import pytest

from tests.support import ROOT
from vkrun.spirv.generated_grammar import OPERANDS
from vkrun.spirv.module import Instruction

# The openings of a remark. Ruff's D401 knows only some of them, and verbs such as "Returns".
REMARK = re.compile(
    r"(An?|The|Th(is|ese|ose|at|ere)|Its?|They|All|Any|Each|Every|Only|Never|Not?|None|True|False"
    r"|Wh(ether|at|ich|en|ere|ile|y)|How|If|For|In|On|With(out)?|As|About|After|Before|Since)\b|`"
)


@pytest.fixture(scope="module")
def nodes():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "vkrun").rglob("*.py"))
    return [node for tree in trees for node in ast.walk(tree)]


def test_the_docstring_of_a_function_opens_with_a_command(nodes):
    """A property is described as an attribute is, with a noun."""
    texts = [
        ast.get_docstring(node) or ""
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and not any(ast.unparse(each).endswith("property") for each in node.decorator_list)
    ]
    assert sum(map(bool, texts)) > 1000
    assert [text for text in texts if REMARK.match(text)] == []


def test_every_class_has_a_docstring_and_a_name_of_its_own(nodes):
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    assert len(classes) > 100
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_operand_that_instruction_declares_is_in_the_grammar():
    known = {word[1:].lstrip("?*") for words in OPERANDS.values() for word in words.split()}
    declared = {name for name in Instruction.__annotations__ if not name.startswith("_")}
    assert declared - known == {"opcode"}
