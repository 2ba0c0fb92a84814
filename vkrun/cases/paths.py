"""The files that a case names."""

import json
import os
import re
from collections.abc import Callable

from vkrun.cases.case import Case, Step

_FILE_VALUE = re.compile(r'([^@{"]*@)(.*?)\s*', re.DOTALL)  # As in x:4xf32=@a.bin.
_JSON_STRING = re.compile(r'"(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|[^"\\\0-\x1f])*"')


def with_paths_changed(text: str, change: Callable[[str], str]) -> str:
    """Return a value with `change` applied to each path in it. JSON has them in its strings."""
    if found := _FILE_VALUE.fullmatch(text):
        return found[1] + change(os.path.expanduser(found[2]))

    def in_string(literal: re.Match[str]) -> str:
        return json.dumps(with_paths_changed(json.loads(literal[0]), change), ensure_ascii=False)

    return _JSON_STRING.sub(in_string, text) if "@" in text else text


def moved(case: Case, folder: str) -> Case:
    """Return the same case, with its paths relative to another folder."""

    def relative(path: str) -> str:
        parent, name = os.path.split(os.path.join(case.folder, path))
        return os.path.relpath(
            os.path.join(os.path.realpath(parent), name), os.path.realpath(folder)
        )

    def values(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(with_paths_changed(text, relative).strip() for text in texts)

    def move(step: Step) -> Step:
        return step.updated(
            kernel=relative(step.kernel),
            include_dirs=tuple(map(relative, step.options.include_dirs)),
            args=values(step.args),
            push=values(step.push),
            expect=values(step.expect),
        )

    buffers = dict(zip(case.buffers, values(tuple(case.buffers.values())), strict=True))
    return case._replace(steps=tuple(map(move, case.steps)), buffers=buffers, folder=folder)


def data_files(case: Case) -> dict[str, str]:
    """Return the path of each file of values, and whether it is "input" or "expectation"."""
    roles: dict[str, str] = {}
    inputs = [*case.buffers.values(), *(x for step in case.steps for x in step.args + step.push)]
    expectations = [text for step in case.steps for text in step.expect]
    for role, texts in ("expectation", expectations), ("input", inputs):
        for text in texts:
            roles |= {os.path.join(case.folder, path): role for path in paths_in(text)}
    return roles


def paths_in(text: str) -> list[str]:
    """Return the paths that a value names."""
    paths: list[str] = []

    def note(path: str) -> str:
        paths.append(path)
        return path

    with_paths_changed(text, note)
    return paths
