"""The rules of the source that neither ruff nor import-linter can state."""

import ast
from collections import Counter

from tests.support import ROOT
from vkrun.spirv.generated_grammar import OPERANDS
from vkrun.spirv.module import Instruction


def test_every_class_has_a_docstring_and_a_name_of_its_own():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "vkrun").rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert len(classes) > 100
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_operand_that_instruction_declares_is_in_the_grammar():
    known = {word[1:].lstrip("?*") for words in OPERANDS.values() for word in words.split()}
    declared = {name for name in Instruction.__annotations__ if not name.startswith("_")}
    assert declared - known == {"opcode"}
