"""The model file: a zip archive of functions and weights. See docs/reference/deployment.md."""

import contextlib
import hashlib
import io
import json
import struct
import zipfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from vkrun.base import files
from vkrun.base.errors import InputError, printable, quoted
from vkrun.executable import encoding, verifier
from vkrun.executable.function import Executable, Global, Resource
from vkrun.executable.resources import Reader, Resources, chunks_of

VERSION = 1
_INDEX = "model.json"
_PAGE_BYTES = 4096
_PADDING_FIELD = 0xD935  # The extra field with which zip tools align a member.
_HEADER_BYTES, _ZIP64_FIELD_BYTES = 30, 20
_MAX_MEMBER_BYTES = 1 << 30  # Of any but the weights.
# What `zipfile`, `json` and the verifier raise on bad input.
_DAMAGE = zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError, RuntimeError, OSError


class Variant(NamedTuple):
    """One compilation of one function."""

    function: str
    target: str  # "cpu" or "gpu" if it is portable, and else the digest of a device's target.
    features: Sequence[str]  # As in its executable.
    device: str = ""  # The name of the device that it was compiled for.


def write(
    file: BinaryIO, variants: Sequence[tuple[Variant, Executable]], resources: Resources
) -> None:
    """Write a model file. Of the variants that suit a device, the first will be used."""
    with zipfile.ZipFile(file, "w") as archive:
        index = {"version": VERSION, "variants": [variant._asdict() for variant, _ in variants]}
        archive.writestr(zipfile.ZipInfo(_INDEX), json.dumps(index, indent=1))
        writer = _WeightWriter(archive, resources)
        for number, (_, executable) in enumerate(variants):
            stored = executable._replace(globals=[*map(writer.stored, executable.globals)])
            archive.writestr(zipfile.ZipInfo(f"variants/{number}"), encoding.encode(stored))


class _WeightWriter:
    """Stores each distinct weight once, under its digest."""

    def __init__(self, archive: zipfile.ZipFile, resources: Resources) -> None:
        self._archive, self._resources = archive, resources
        self._digests: dict[bytes | Resource, str] = {}

    def stored(self, global_: Global) -> Global:
        """Store a global's contents, and return the global that refers to them."""
        if (contents := global_.contents) is None:
            return global_

        def chunks() -> Iterator[bytes]:
            if isinstance(contents, bytes):
                return iter([contents])
            read = self._resources.reader_of(contents.name, global_.nbytes)
            return chunks_of(read, global_.nbytes)

        if contents not in self._digests:
            hasher = hashlib.sha256()
            for chunk in chunks():
                hasher.update(chunk)
            if (digest := hasher.hexdigest()) not in self._digests.values():
                self._add(f"weights/{digest}", global_.nbytes, chunks())
            self._digests[contents] = digest
        return global_._replace(contents=Resource(self._digests[contents]))

    def _add(self, name: str, nbytes: int, chunks: Iterator[bytes]) -> None:
        """Add a member whose data is aligned, so that a reader may map it."""
        member, alignment = zipfile.ZipInfo(name), _PAGE_BYTES if nbytes >= _PAGE_BYTES else 16
        member.extra = struct.pack("<3H", _PADDING_FIELD, 2, alignment)
        start = self._archive.start_dir + _HEADER_BYTES + len(name) + len(member.extra)
        padding = -(start + _ZIP64_FIELD_BYTES) % alignment
        member.extra = struct.pack(f"<3H{padding}x", _PADDING_FIELD, 2 + padding, alignment)
        with self._archive.open(member, "w", force_zip64=True) as stream:
            for chunk in chunks:
                stream.write(chunk)
        member.extra = b""  # The archive's directory needs no padding.


class ModelFile:
    """An open model file. Each member is checked against its CRC as it is read."""

    def __init__(self, path: files.Path) -> None:
        self.shown = files.shown(path)
        self._file = files.open_binary(path)

    def __enter__(self) -> "ModelFile":
        try:
            with self._reading():
                self._read_index()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *details: object) -> None:
        self._file.close()

    def _read_index(self) -> None:
        self._archive = zipfile.ZipFile(self._file)
        size = self._file.seek(0, io.SEEK_END)
        for member in self._archive.infolist():
            encoding.require_stored(member, size)
        index = json.loads(self._member(_INDEX))
        if type(version := index["version"]) is int and version > VERSION:
            raise InputError(
                f"{self.shown} is a model file of version {version}, and this vkrun reads those "
                f"up to {VERSION}: upgrade vkrun"
            )
        listed = (Variant(**each) for each in index["variants"])
        self.variants = [each._replace(features=(*each.features,)) for each in listed]
        if version != VERSION or not self.variants or not all(map(_is_variant, self.variants)):
            raise ValueError("its index is bad")
        self._codes = [self._member(f"variants/{n}") for n in range(len(self.variants))]
        self.code_digest = hashlib.sha256(b"".join(self._codes)).hexdigest()

    def _member(self, name: str) -> bytes:
        if self._archive.getinfo(name).file_size > _MAX_MEMBER_BYTES:
            raise ValueError(f"{name} is too large")
        return self._archive.read(name)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            cause = printable(str(error.args[0] if isinstance(error, KeyError) else error))
            said = f"{self.shown} is damaged, cut short or no model file: {cause[:200]}"
            raise InputError(said) from None

    @property
    def functions(self) -> list[str]:
        """The names of its functions."""
        return [*dict.fromkeys(each.function for each in self.variants)]

    def variants_of(self, entry: str | None) -> list[Variant]:
        """Return the variants of a function. Its name may be left out if it is the only one."""
        names = ", ".join(map(quoted, self.functions))
        if entry is None and len(self.functions) != 1:
            raise InputError(f"{self.shown} has the entry points {names}: choose one with --entry")
        if entry is not None and entry not in self.functions:
            raise InputError(f"{self.shown} has no entry point {quoted(entry)}; it has {names}")
        return [each for each in self.variants if entry in (None, each.function)]

    def executable_of(self, variant: Variant) -> Executable:
        """Return a variant's executable, once it and the sizes of its weights are verified."""
        with self._reading():
            code = self._codes[self.variants.index(variant)]
            executable = verifier.verify(encoding.decode(code))
            for each in executable.globals:
                if isinstance(each.contents, Resource):
                    self.reader_of(each.contents.name, each.nbytes)
        return executable

    def reader_of(self, name: str, nbytes: int) -> Reader:
        """Return a reader of a weight, which must have this size."""
        with self._reading():
            if (member := self._archive.getinfo(f"weights/{name}")).file_size != nbytes:
                raise ValueError(f"a weight has {member.file_size:,} bytes, and needs {nbytes:,}")
            stream = self._archive.open(member)

        def read(size: int) -> bytes:
            with self._reading():
                return stream.read(size)

        return read

    def digest_of(self, name: str) -> str:
        """Return a weight's digest. Its CRC shows if it was edited under its old name."""
        return f"{name}-{self._archive.getinfo(f'weights/{name}').CRC}"

    def check_weights(self) -> int:
        """Read every weight, so that any damage shows, and return their size."""
        weights = [x for x in self._archive.infolist() if x.filename.startswith("weights/")]
        for each in weights:
            read = self.reader_of(each.filename.removeprefix("weights/"), each.file_size)
            for _ in chunks_of(read, each.file_size):
                pass
        return sum(each.file_size for each in weights)


_is_variant = verifier.test_for(Variant)
