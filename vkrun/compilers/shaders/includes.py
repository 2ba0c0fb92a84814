"""Copies of a source and its headers, in the form that glslang and Slang both read rightly.

glslang fails on a byte order mark, lacks `#pragma once`, and follows a cycle of includes until
memory runs out. Slang refuses every cycle, even one that include guards end. So vkrun finds the
headers itself, and gives each a clean copy for each depth at which it is included. The copies form
no cycle, and the compiler's own preprocessor still decides which includes are reached.
"""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vkrun.base import files
from vkrun.base.errors import InputError, quoted
from vkrun.compilers.shaders import workspace
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Module
from vkrun.spirv.parsing import MAX_MODULE_BYTES

MAX_DEPTH = 48
COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
STRING = r'"(?:\\.|[^"\\\n])*"'
_DIRECTIVE = re.compile(
    rf"""^[ \t]*(?:/\*[^\n]*?\*/[ \t]*)?\#[ \t]*
         (?:include[ \t]*["<](?P<header>[^">\n]*)[">]|(?P<once>pragma[ \t]+once\b))
         |{COMMENT}|{STRING}""",
    re.MULTILINE | re.DOTALL | re.VERBOSE,
)
_ALIAS = re.compile(r"vkrun_file_(\d+)")
_FAILURE = re.compile(r"vkrun_failure_(\d+)")
# Slang goes on after an #error, and would take exponential time over an unguarded cycle.
_STOP = "VKRUN_STOPS_INCLUDING"


class _Inclusion(NamedTuple):
    """A file, as it is reached through one chain of includes."""

    path: str
    depth: int
    folders: tuple[str, ...]  # Its own and those of the files that include it, innermost first.


class SourceTree:
    """A kernel's text and all the headers that it may include.

    The compiler knows each file by an alias, so that no path has to be written into source.
    """

    def __init__(self, path: files.Path, text: str, include_dirs: Sequence[str]) -> None:
        self._include_dirs = include_dirs
        self._failures: list[str] = []  # What an #error in a copy stands for.
        self._copies: dict[object, str] = {}
        self._unvisited: list[tuple[str, _Inclusion, list[str | None]]] = []
        self._read = functools.cache(lambda path: files.read_text(path, MAX_MODULE_BYTES))
        self.paths = [os.fspath(path)]  # The kernel comes first.
        self._numbers = {os.path.realpath(path): 0} if files.folder_of(path) else {}
        self.headers: dict[str, tuple[int, str]] = {}  # Each copy's file number and text.
        folders = (os.path.dirname(path),) if files.folder_of(path) else ()
        kernel = _Inclusion(self.paths[0], 0, folders)
        self.text = self._redirect(text, 0, kernel, self._find_all(text, kernel))
        while self._unvisited:
            name, header, found = self._unvisited.pop()
            number = self._numbers[os.path.realpath(header.path)]
            text = self._redirect(self._read(header.path), number, header, found)
            self.headers[name] = number, text

    @property
    def includes_anything(self) -> bool:
        return bool(self.headers or self._failures)

    @property
    def texts(self) -> list[str]:
        """The text of each file, once."""
        return [self.text, *dict(self.headers.values()).values()]

    def write_headers(
        self, folder: str, edit: Callable[[str, int], str] = lambda text, _: text
    ) -> None:
        """Write the copies. `edit` takes a copy's text and its file's number."""
        for name, (number, text) in self.headers.items():
            workspace.write(
                folder,
                name,
                f"#if !defined({_STOP}) && !defined({_once(number)})\n"
                f'#line 1 "{alias(number)}"\n{edit(text, number)}\n\n#endif\n',
            )
        for number in range(len(self._failures)):
            text = f"#ifndef {_STOP}\n#define {_STOP}\n#error vkrun_failure_{number}\n#endif\n"
            workspace.write(folder, f"vkrun_stop_{number}.h", text)

    def restore_report(self, report: str) -> str:
        """Return a compiler's messages with the real names of files, and vkrun's own failures."""
        if failure := _FAILURE.search(report):
            return self._failures[int(failure[1])]
        return _ALIAS.sub(lambda found: self.paths[int(found[1])], report)

    def restore_module(self, module: Module) -> Module:
        """Return the module with real file names, relative to the kernel's folder."""
        beside = os.path.dirname(self.paths[0])

        def name_of(found: re.Match[str]) -> str:
            path = self.paths[int(found[1])]
            name = path if os.path.isabs(path) else os.path.relpath(path, beside or os.curdir)
            return name.encode(errors="replace").decode()

        renamed = (
            each.replace(string=name_of(found))
            if each.opcode == Op.String and (found := _ALIAS.fullmatch(each.string))
            else each
            for each in module.instructions
        )
        return Module(module.version_word, module.bound, renamed)

    def _find_all(self, text: str, includer: _Inclusion) -> list[str | None]:
        """Return the path of each header that the text names, or None where there is none."""
        folders = *includer.folders, *self._include_dirs
        names = [x["header"] for x in _DIRECTIVE.finditer(text) if x["header"] is not None]
        candidates = (
            (os.path.join(folder, name.replace("\\", "/")) for folder in folders)
            if not os.path.isabs(name)
            else [name]
            for name in names
        )
        return [next(filter(os.path.isfile, paths), None) for paths in candidates]

    def _redirect(
        self, text: str, number: int, includer: _Inclusion, found: list[str | None]
    ) -> str:
        """Return the text with each include naming a copy. No line moves."""
        paths = iter(found)

        def replace(directive: re.Match[str]) -> str:
            if directive["once"]:
                return f"#define {_once(number)}"
            if directive["header"] is None:
                return directive[0]
            try:
                return f'#include "{self._copy_of(directive["header"], next(paths), includer)}"'
            except InputError as error:
                line = text.count("\n", 0, directive.start()) + 1
                return f'#include "{self._failing(f"{self.paths[number]}:{line}: {error}")}"'

        return _DIRECTIVE.sub(replace, text)

    def _copy_of(self, name: str, path: str | None, includer: _Inclusion) -> str:
        """Return the name of a header's copy, and queue the copy if it is new."""
        if path is None:
            raise InputError(f"the header {quoted(name)} is not beside it, nor in a folder of -I")
        if includer.depth == MAX_DEPTH:
            raise InputError(
                f"{quoted(name)} is included more than {MAX_DEPTH} deep: if headers include each "
                "other, give them include guards"
            )
        real, tidy = os.path.realpath(path), os.path.normpath(path)
        path = (
            tidy if os.path.realpath(tidy) == real else real
        )  # They differ after a link and "..".
        folders = tuple(dict.fromkeys([os.path.dirname(path), *includer.folders]))
        header = _Inclusion(path, includer.depth + 1, folders)
        found = self._find_all(self._read(path), header)
        if self._numbers.setdefault(real, len(self.paths)) == len(self.paths):
            self.paths.append(path)
        key = real, header.depth, *found
        if key not in self._copies:
            self._copies[key] = f"vkrun_copy_{len(self._copies)}.h"
            self._unvisited.append((self._copies[key], header, found))
        return self._copies[key]

    def _failing(self, message: str) -> str:
        """Return the name of a header that fails with this message, if it is reached."""
        self._failures.append(message)
        return f"vkrun_stop_{len(self._failures) - 1}.h"


def alias(number: int) -> str:
    """Return the name by which the compiler knows a file."""
    return f"vkrun_file_{number}"


def _once(number: int) -> str:
    return f"VKRUN_HAS_INCLUDED_{number}"
