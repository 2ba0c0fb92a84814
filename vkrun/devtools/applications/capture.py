"""Saving an application's dispatches as case files."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from vkrun.base import files
from vkrun.base.errors import Error, InputError
from vkrun.cases import casefile, paths
from vkrun.cases.case import CASE_SUFFIX
from vkrun.devtools.applications.census import Census
from vkrun.devtools.applications.model.modules import ModuleCache
from vkrun.devtools.applications.model.ordering import BarrierCandidate
from vkrun.devtools.applications.process.channel import LayerChannel
from vkrun.devtools.applications.sessions.probes import SnapshotProbe
from vkrun.devtools.applications.sessions.session import SubmittedDispatch
from vkrun.devtools.applications.sessions.snapshots import SnapshotSession
from vkrun.devtools.capture.case_writer import CaseWriter, plain_name
from vkrun.devtools.capture.record import DispatchRecord
from vkrun.values.chunk_lists import CHUNK_LIST_SUFFIX, chunk_paths

DEFAULT_LIMIT_MIB = 16384
Place = tuple[object, int]  # A storage of the application's, and an offset in it.


class SavedDispatch(NamedTuple):
    """A dispatch that has a case file."""

    number: int
    kernel: str
    path: str
    device: str  # The name of the one that it ran on.
    has_finished: bool
    # Where its memory was: each argument by its position, and each shared buffer by its name.
    places: dict[int | str, Place]

    def __str__(self) -> str:
        return f"dispatch {self.number} ({self.kernel})"


class ApplicationCapture:
    """The `RecordSink` that writes into one folder, whichever process a dispatch comes from."""

    def __init__(
        self, folder: str, census: Census, memory_limit: int, *, seeks_barriers: bool = False
    ) -> None:
        self.census, self.memory_limit, self.modules = census, memory_limit, ModuleCache()
        self.candidates: list[BarrierCandidate] | None = [] if seeks_barriers else None
        self.saved: dict[int, SavedDispatch] = {}  # By number.
        self._folder, self._writer = folder, CaseWriter(folder, DEFAULT_LIMIT_MIB)

    def new_session(self, channel: LayerChannel, process: int) -> SnapshotSession:
        return SnapshotSession(channel, self)

    def save(
        self, dispatch: SubmittedDispatch[SnapshotProbe], device: str, record: DispatchRecord
    ) -> bool:
        number, earlier = dispatch.number, self.saved.pop(dispatch.number, None)
        path = earlier.path if earlier else self._new_path(number, dispatch.name)
        # A block's contents change only when a command buffer that names it is submitted.
        self._writer.blobs.trust_mappings(
            record.after and (dispatch.recording, dispatch.queue, dispatch.submit)
        )
        try:
            self._writer.save(path, record, may_write_parts=True)
        except Error as error:
            if record.after:  # Else it is counted when it finishes, or is given up.
                self.census.missed.add(number, dispatch.name, str(error))
            return False
        places: dict[int | str, Place] = {}
        if self.candidates is not None:
            places |= {n: (x.storage, x.start) for n, x in enumerate(record.settings.arguments)}
        if self.candidates is not None and record.settings.address_space.buffers:
            places |= {f"$m{n}": (x.storage, x.start) for n, x in enumerate(record.before.groups)}
        has_finished = record.after is not None
        self.saved[number] = SavedDispatch(
            number, dispatch.name, path, device, has_finished, places
        )
        self.census.saved += has_finished
        return True

    def miss(self, number: int, name: str, reason: str) -> None:
        """Count a dispatch, and leave a file in its place that no test can pass."""
        self.census.missed.add(number, name, reason)
        with contextlib.suppress(Error):  # The disk may be full.
            text = casefile.format_incomplete(f"dispatch {number} ({name}): {reason}")
            files.write_atomically(self._new_path(number, name), text)

    def _new_path(self, number: int, kernel: str) -> str:
        """Return a path that sorts by the number. An earlier capture in the folder is kept."""
        stem = os.path.join(self._folder, f"{number:06}-{plain_name(kernel)}")
        stems = itertools.chain([stem], (f"{stem}-{again}" for again in itertools.count(2)))
        return next(x + CASE_SUFFIX for x in stems if not os.path.lexists(x + CASE_SUFFIX))

    def in_order(self) -> list[SavedDispatch]:
        return [self.saved[number] for number in sorted(self.saved)]


def export_cases(chosen: Sequence[SavedDispatch], folder: str) -> dict[int, str]:
    """Copy some cases into another folder with all their data, and return their paths by number."""
    exported = {}
    for saved in chosen:
        [case] = casefile.read_cases(saved.path)
        needed = [case.path_of(case.steps[0]), *paths.data_files(case)]
        needed += [
            x for each in needed if each.endswith(CHUNK_LIST_SUFFIX) for x in chunk_paths(each)
        ]
        for source in *needed, saved.path:
            copy = os.path.join(folder, os.path.relpath(source, case.folder))
            files.make_directory(os.path.dirname(copy))
            try:
                if source == saved.path or not os.path.exists(copy):
                    shutil.copyfile(source, copy)
            except OSError as error:
                raise InputError(f"cannot write {files.shown(copy)}: {error.strerror}") from None
        exported[saved.number] = copy
    return exported
