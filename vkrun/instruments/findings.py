"""What the sanitizer or a failed assertion reports, and how it reads."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vkrun.base import files
from vkrun.base.errors import InputError, printable

_MAX_SOURCE_BYTES, _MAX_COLUMNS = 64 << 20, 200


class Finding(NamedTuple):
    """One fault in a kernel. The message starts with the file and the line, if they are known."""

    kind: str
    message: str
    details: dict[str, Any]
    file: str | None = None
    line: int | None = None

    def to_json(self) -> dict[str, Any]:
        place = {"file": self.file, "line": self.line}
        return {"kind": self.kind, "message": self.message, **place, **self.details}


def format_findings(findings: Sequence[Finding]) -> str:
    """Return the findings as text, sorted by source line. Each line is shown below its findings."""
    return "\n".join(_lines(findings))


def _lines(findings: Sequence[Finding]) -> Iterator[str]:
    ordered = sorted(findings, key=lambda each: (each.file or "", each.line or 0))
    for (file, line), group in itertools.groupby(ordered, lambda each: (each.file, each.line)):
        yield from (finding.message for finding in group)
        if file and line and (text := _source_line(file, line)):
            yield f"{line:>6} | {printable(text[:_MAX_COLUMNS])}"


def _source_line(file: str, line: int) -> str:
    """Return the text of a line, or "" if the file that the module names is not here."""
    with contextlib.suppress(InputError, IndexError):
        if isinstance(file, files.Inline) or os.path.isfile(file):
            return files.read_text(file, _MAX_SOURCE_BYTES).split("\n")[line - 1].strip()
    return ""
