"""Storing the records of this package in a zip archive, and reading them back.

    version          the format's version, in decimal
    sizes.json       every expression once, after its operands: a name, or [operator, *operands]
    record.json      the record, as {"record": its type, field: value, ...} without the defaults
    data/0, data/1   each string of bytes, such as a module, uncompressed

In the JSON, {"size": n} stands for expression n, and {"data": n} for the member `data/n`. Equal
records give equal archives.
"""

import functools
import io
import json
import zipfile
from typing import Any

from vkrun.executable import function, programs, sizes, steps

# A change needs a new version unless it only adds a record, or a field with a default.
VERSION = 1
Storable = programs.Compiled | programs.HostCall | programs.ReferenceProgram
_RECORD_TYPES: dict[str, Any] = {
    name: value
    for module in (function, programs, steps)
    for name, value in vars(module).items()
    if hasattr(value, "_fields")
}


class _Writer:
    """Turns records into JSON values, and collects the expressions and the bytes in them."""

    def __init__(self) -> None:
        self.sizes: dict[sizes.Expression, int] = {}
        self.data: dict[bytes, int] = {}

    def plain(self, value: object) -> object:
        if isinstance(value, bytes):
            return {"data": self.data.setdefault(value, len(self.data))}
        if isinstance(value, sizes.Expression):
            for node in sizes.walk([value], skip=self.sizes):
                self.sizes[node] = len(self.sizes)
            return {"size": self.sizes[value]}
        if not isinstance(value, tuple | list):
            return value
        items, name = [*map(self.plain, value)], type(value).__name__
        if (kind := _RECORD_TYPES.get(name)) is None:
            return items
        defaults = {field: self.plain(x) for field, x in kind._field_defaults.items()}
        fields = zip(kind._fields, items, strict=True)
        return {"record": name, **{k: x for k, x in fields if x != defaults.get(k, ...)}}

    def row_of(self, node: sizes.Expression) -> object:
        if isinstance(node, sizes.Operation):
            return [node.operator, *map(self.plain, node.operands)]
        return sizes.to_text(node)


class _Reader:
    """Turns the JSON values of an archive back into records."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._read = functools.cache(archive.read)
        self._sizes: list[sizes.Size] = []
        for row in json.loads(archive.read("sizes.json")):
            is_name = isinstance(row, str)
            self._sizes.append(sizes.variable(row) if is_name else sizes.apply(*self.value(row)))

    def value(self, plain: object) -> Any:
        match plain:
            case list():
                return tuple(map(self.value, plain))
            case {"record": name, **fields}:
                return _RECORD_TYPES[name](**{str(k): self.value(x) for k, x in fields.items()})
            case {"size": number}:
                return self._sizes[number]
            case {"data": number}:
                return self._read(f"data/{number}")
        return plain


def encode(record: Storable) -> bytes:
    """Return the archive of a record."""
    writer, output = _Writer(), io.BytesIO()
    plain = writer.plain(record)
    members = {
        "version": str(VERSION).encode(),
        "sizes.json": json.dumps([*map(writer.row_of, writer.sizes)]).encode(),
        "record.json": json.dumps(plain).encode(),
        **{f"data/{number}": data for data, number in writer.data.items()},
    }
    with zipfile.ZipFile(output, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # A bare name would add today's date.
    return output.getvalue()


def decode(data: bytes) -> Storable:
    """Return the record in an archive. Each of its sequences is a tuple.

    Bad data raises what `zipfile` and `json` do. The cache has checked its own entries already.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            require_stored(member, len(data))
        if (version := int(archive.read("version"))) != VERSION:
            raise ValueError(f"its code has format {version}, and vkrun reads {VERSION}")
        record: Storable = _Reader(archive).value(json.loads(archive.read("record.json")))
    return record


def require_stored(member: zipfile.ZipInfo, archive_bytes: int) -> None:
    """Refuse a member that is compressed, or larger than its archive: it could fill the memory."""
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{member.filename} is compressed")
    if not member.file_size == member.compress_size <= archive_bytes:
        raise ValueError(f"{member.filename} has the wrong size")
