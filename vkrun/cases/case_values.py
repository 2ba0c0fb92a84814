"""Parsing the values of a case, among them the buffers that its steps share."""

import re
from collections.abc import Mapping
from typing import Any

from vkrun.base.errors import InputError, about, counted, printable, quoted
from vkrun.cases import migration
from vkrun.cases.case import Case
from vkrun.values.numbers import parse_constant
from vkrun.values.parser import ValueContext, parse_value
from vkrun.values.value import Value

_REFERENCE = re.compile(r"\$([\w-]+)(?:\[([0-9]{1,19}):([0-9]{1,19})\])?")


class CaseValues:
    """The parser of one case's values. It keeps each shared buffer, so that all steps get one."""

    def __init__(self, case: Case, max_bytes: int) -> None:
        self.case = case
        self.context = ValueContext(folder=case.folder, max_bytes=max_bytes)
        self.needs_version_1 = False  # Whether a later version would read the case otherwise.
        self._shared: dict[str, Value] = {}

    def parse(self, text: str, context: ValueContext) -> Value:
        """Return a value of this case, as the version of its file means it."""
        migrated = migration.context_for_files(self.case, text, context)
        self.needs_version_1 |= migrated != context
        return parse_value(text, migrated)

    def shared(self, reference: str, context: ValueContext | None = None) -> Value:
        """Return `$NAME` or `$NAME[START:STOP]`. The first use types an untyped buffer."""
        match = _REFERENCE.fullmatch(reference)
        names = list(self.case.buffers)
        if match is None or match[1] not in names:
            known = ", ".join(f"${printable(name)}" for name in names) or "none"
            raise InputError(
                f"{quoted(reference[:40])} is not $NAME or $NAME[A:B] for a buffer of: {known}"
            )
        name = match[1]
        if name not in self._shared:
            seed = self.case.seed, names.index(name), 1
            with about(f"buffer ${name}"):
                seeded = (context or self.context)._replace(seed=seed)
                self._shared[name] = self.parse(self.case.buffers[name], seeded)
        value = self._shared[name]
        if match[2] is None:
            return value
        start, stop = int(match[2]), int(match[3])
        if not start <= stop <= value.array.size:
            raise InputError(
                f"{reference} is outside the buffer's {counted(value.array.size, 'element')}"
            )
        return Value(value.array.reshape(-1)[start:stop])


def parse_constants(texts: Mapping[str, str], flag: str) -> dict[str, Any]:
    """Return the values of push or specialization constants. Errors name `flag`."""
    values = {}
    for name, text in texts.items():
        with about(f"{flag} {printable(name)}"):
            values[name] = parse_constant(text)
    return values
