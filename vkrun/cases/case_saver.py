"""Saving a run as a case file, with its results as the expectations, for `--save-case`."""

import itertools
import os
from collections.abc import Sequence

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.cases import casefile, migration, paths
from vkrun.cases.case import CASE_SUFFIX, Case, is_case_file
from vkrun.cases.prepared_case import PreparedCase
from vkrun.values.formatter import MAX_SHOWN, file_contents, format_value

_OPEN_FILES = "/dev/stdin", "/dev/fd/", "/proc/self/fd/"  # These mean other files in each process.


class CaseSaver:
    """A case file to be written. It is made before the launch, so that a bad path fails early."""

    def __init__(self, ready: PreparedCase, path: str, other_outputs: Sequence[str]) -> None:
        if not is_case_file(path):
            raise InputError(
                f"the name of a case file ends in {CASE_SUFFIX}; got {files.shown(path)}"
            )
        if len(ready.steps) > 1:
            raise InputError("--save-case writes one launch, and this case has several")
        if ready.values.needs_version_1 or migration.changes_types(ready.case, ready.steps[0].step):
            raise InputError(
                "this case has values that only version 1 of the format reads in this way, so "
                "--save-case cannot write it anew: copy its file instead"
            )
        self._step, self._path, step = ready.steps[0], path, ready.steps[0].step
        if isinstance(step.kernel, files.Inline):
            raise InputError("--save-case needs a kernel in a file, not on standard input")
        for source in ready.case.path_of(step), *paths.data_files(ready.case):
            if not os.path.isfile(source) or source.startswith(_OPEN_FILES):
                raise InputError(
                    f"--save-case needs {files.shown(source)} in a file that can be read again"
                )
        if not (self._step.written or self._step.expectations):
            raise InputError("the kernel writes no buffer, so a case would have nothing to expect")
        files.check_writable(path)
        self._other_outputs = {os.path.realpath(each) for each in other_outputs}
        step = step._replace(grid=step.grid if step.threads else self._step.grid)
        self._case = paths.moved(ready.case._replace(steps=(step,)), os.path.dirname(path))
        self._refuse_to_lose_cases()

    def _refuse_to_lose_cases(self) -> None:
        """Refuse to replace a file, unless it holds only older results of this same launch."""
        if not (os.path.isfile(self._path) and os.path.getsize(self._path)):
            return
        try:
            stored = casefile.read_cases(self._path)
        except InputError:
            stored = []
        if [*map(_without_expectations, stored)] != [_without_expectations(self._case)]:
            raise InputError(
                f"--save-case would overwrite {files.shown(self._path)}, which holds something "
                "other than this launch: choose another name, or delete the file"
            )

    def save(self) -> None:
        """Write the case, and beside it each result that is too long to stand in it."""
        contents: dict[files.Path, bytes | memoryview] = {}
        (step,) = self._case.steps
        expect = list(step.expect)
        checked = [expectation.actual for expectation in self._step.expectations]
        stem = os.path.basename(self._path).removesuffix(CASE_SUFFIX)
        for index in self._step.written:
            value = self._step.values[index]
            if any(value is other for other in checked):
                continue
            if sum(field.size for _, field in value.fields()) <= MAX_SHOWN:
                expect.append(f"{index}:{format_value(value)}")
                continue
            suffix = ".json" if value.layout else ".npy"
            data = file_contents(value, stem + suffix)
            path = self._place_for(data, f"{stem}.{index}", suffix)
            if not os.path.lexists(path):
                contents[path] = data
            expect.append(f"{index}:@{os.path.basename(path)}")
        saved = self._case._replace(steps=(step._replace(expect=tuple(expect)),))
        files.write_all_atomically(contents | {self._path: casefile.format_case(saved)})

    def _place_for(self, data: bytes | memoryview, stem: str, suffix: str) -> str:
        """Return a path beside the case file that is free, or that holds this data already.

        No other file is ever replaced, since any case may have it as an input or an expectation.
        """

        def is_usable(path: str) -> bool:
            if os.path.realpath(path) in self._other_outputs:
                return False
            is_as_long = os.path.isfile(path) and os.path.getsize(path) == len(data)
            return not os.path.lexists(path) or (is_as_long and files.read_bytes(path) == data)

        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(filter(is_usable, (os.path.join(self._case.folder, x + suffix) for x in names)))


def _without_expectations(case: Case) -> object:
    """Return what a case launches, without what it expects."""
    case = paths.moved(case, case.folder)  # This spells each path in one way.
    steps = [step._replace(expect=(), rtol=None, atol=None, ulp=None) for step in case.steps]
    return steps, case.buffers, case.seed
