"""--save-case: a run, written down with its results as the expectations."""

import os

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.cases import casefile
from vkrun.cases.case import CASE_SUFFIX, Case, is_case_file
from vkrun.cases.naming import split_prefix
from vkrun.cases.running import ReadyCase
from vkrun.values.formatting import MAX_SHOWN, file_contents, format_value
from vkrun.values.parsing import split_type


class CaseSaver:
    """Saves a run as a case file. It is made before the launch, so that a bad path fails early."""

    def __init__(self, ready: ReadyCase, path: str, overwritten: list[str]) -> None:
        if not is_case_file(path):
            raise InputError(
                f"the name of a case file ends in {CASE_SUFFIX}; got {files.shown(path)}"
            )
        if isinstance(ready.steps[0].step.kernel, files.Inline):
            raise InputError("--save-case needs a kernel in a file, not on standard input")
        if len(ready.steps) > 1:
            raise InputError("--save-case writes one launch, and this case has several")
        if not (ready.steps[0].written or ready.steps[0].expectations):
            raise InputError("the kernel writes no buffer, so a case would have nothing to expect")
        self._ready, self._path = ready, path
        self._folder = os.path.realpath(os.path.dirname(path))
        inputs = [
            self._moved(text) for text in (*ready.steps[0].step.args, *ready.case.buffers.values())
        ]
        for output in map(os.path.abspath, overwritten):
            if any(text.endswith(f"@{self._relative(output)}") for text in inputs):
                raise InputError(
                    f"--out would overwrite {files.shown(output)}, which the case needs"
                )

    def save(self) -> None:
        case, ready = self._ready.case, self._ready.steps[0]
        step = ready.step
        contents: dict[files.Path, bytes | memoryview] = {}
        expect = [self._moved(text) for text in step.expect]
        checked = [expectation.actual for expectation in ready.expectations]
        for index in ready.written:
            value = ready.values[index]
            if any(value is other for other in checked):
                continue
            if sum(field.size for _, field in value.fields()) <= MAX_SHOWN:
                expect.append(f"{index}:{format_value(value)}")
                continue
            stem = os.path.basename(self._path).removesuffix(CASE_SUFFIX)
            name = f"{stem}.{index}.{'json' if value.layout else 'npy'}"
            contents[os.path.join(self._folder, name)] = file_contents(value, name)
            expect.append(f"{index}:@{name}")
        step = step._replace(
            kernel=self._relative(step.kernel),
            args=tuple(map(self._moved, step.args)),
            push=tuple(map(self._moved_member, step.push)),
            include_dirs=tuple(self._relative(each) for each in step.include_dirs),
            grid=step.grid if step.threads else ready.grid,
            expect=tuple(expect),
        )
        buffers = {name: self._moved(text) for name, text in case.buffers.items()}
        saved: Case = case._replace(steps=(step,), buffers=buffers)
        files.write_all_atomically(contents | {self._path: casefile.format_case(saved)})

    def _moved_member(self, text: str) -> str:
        name, _, value = text.partition("=")
        return f"{name}={self._moved(value)}" if "@" in value else text

    def _moved(self, text: str) -> str:
        """A value, with any path in it made relative to the new file."""
        body = split_type(split_prefix(text)[1])[1] or ""
        if not body.startswith("@"):
            return text.strip()
        return f"{text.strip().removesuffix(body)}@{self._relative(os.path.expanduser(body[1:]))}"

    def _relative(self, path: str) -> str:
        whole = os.path.join(self._ready.case.folder, path)
        folder, name = os.path.split(whole)
        return os.path.relpath(os.path.join(os.path.realpath(folder), name), self._folder)
