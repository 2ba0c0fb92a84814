"""Numbering the places whose accesses can race, so that a stamp or a queue can name one."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.ordering import DOMAINS, is_coherent
from vkrun.instruments.sanitizer.shadow.memory import Shadow, Shadows
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.generated_grammar import Op


class Form(NamedTuple):
    """All that the code which checks an access depends on. Many sites have the same."""

    domain: int
    kind: str
    is_private: bool  # Whether other workgroups may never see it, since it is not coherent.
    kinds: tuple[str, ...]  # Those that a cell keeps, in their order.
    needs_a_value: bool  # Whether it reads workgroup memory that starts without one.


class Sites:
    """The accesses that have a shadow. Those of one line, variable and form are one site.

    Sites are numbered in the order of their forms, so each form has a range of numbers.
    """

    def __init__(self, code: CheckedCode, shadows: Shadows) -> None:
        self._code, self._shadows = code, shadows
        watched = [(self._key_of(each), each) for each in code.accesses if shadows.of(each)]
        first = dict(reversed(watched))
        keys = sorted(dict(watched), key=lambda key: key[0])
        self.accesses = [first[key] for key in keys]  # One for each site.
        self._numbers = {key: number for number, key in enumerate(keys)}
        self.forms: dict[Form, range] = {}
        for form, group in itertools.groupby(keys, lambda key: key[0]):
            numbers = [self._numbers[key] for key in group]
            self.forms[form] = range(numbers[0], numbers[-1] + 1)

    def of(self, access: Access) -> tuple[Form, int]:
        """Return the form and the number of an access's site."""
        key = self._key_of(access)
        return key[0], self._numbers[key]

    def numbers(self, domain: int, kind: str, only_coherent: bool = False) -> range:
        """Return the sites of one kind of access, coherent ones first. Stamps count from 1."""
        ranges = [
            numbers
            for form, numbers in self.forms.items()
            if form[:2] == (domain, kind) and not (only_coherent and form.is_private)
        ]
        return range(ranges[0].start, ranges[-1].stop) if ranges else range(0)

    def _key_of(self, access: Access) -> tuple[Form, Hashable]:
        shadow = self._shadows.of(access)
        assert shadow
        is_private = access.space != "workgroup" and not is_coherent(self._code, access)
        needs_a_value = self._needs_a_value(access, shadow)
        form = Form(DOMAINS[access.space], access.kind, is_private, (*shadow.words,), needs_a_value)
        return form, (access.source, access.space == "address" or access.path.variable)

    def _needs_a_value(self, access: Access, shadow: Shadow) -> bool:
        code, instruction = self._code, access.instruction
        if access.space != "workgroup" or code.misses_writes or "merge" in shadow.words:
            return False
        is_dropped = instruction.result not in code.usage.users
        only_writes = access.kind == "write" or instruction.opcode == Op.AtomicStore
        only_writes |= instruction.opcode == Op.AtomicExchange and is_dropped
        return not (only_writes or code.module.define(access.path.variable).initializer)
