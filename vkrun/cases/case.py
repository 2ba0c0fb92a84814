"""A run, as the command line or a case file spells it. Nothing here is parsed or loaded yet."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vkrun.base.errors import InputError
from vkrun.compilers.options import DEFAULT_OPTIONS, Options

CASE_SUFFIX = ".vkrun.toml"
VERSION = 2
ADDRESS_MARK = "&"  # In front of a pointer's value, it says that this is a plain address.


class Step(NamedTuple):
    """One launch, and what to expect after it."""

    kernel: str
    options: Options = DEFAULT_OPTIONS  # Without `spec` and `samplers`, which are still text.
    spec: tuple[str, ...] = ()
    samplers: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    grid: tuple[int, ...] | None = None
    threads: tuple[int, ...] | None = None
    push: tuple[str, ...] = ()
    expect: tuple[str, ...] = ()
    rtol: float | None = None
    atol: float | None = None
    ulp: int | None = None
    addresses: tuple[
        str, ...
    ] = ()  # Each is ADDRESS=$BUFFER: where the case's data has that buffer.

    def settings(self) -> dict[str, Any]:
        """Return its own fields and its options in one flat table, as flags and files name them."""
        own = self._asdict()
        return vars(own.pop("options")) | own

    def updated(self, **settings: Any) -> "Step":
        """Return a copy with other values for some of its `settings`."""
        own = {key: settings.pop(key) for key in self._fields if key in settings}
        return self._replace(options=dataclasses.replace(self.options, **settings), **own)


class Case(NamedTuple):
    """Launches that run in order, and the settings that they share."""

    name: str
    steps: tuple[Step, ...]
    buffers: Mapping[str, str]  # Shared between the steps, as $NAME.
    folder: str = ""  # Relative paths start here.
    seed: int = 0
    reinterpret: bool = False
    allow_unwritten: tuple[str, ...] = ()
    version: int = VERSION  # That of its file. `migration` has what an older one means.

    def path_of(self, step: Step) -> str:
        """Return the path of a step's kernel. One from standard input stays an `Inline`."""
        return os.path.join(self.folder, step.kernel) if self.folder else step.kernel

    def options_of(self, step: Step) -> Options:
        """Return the options of a step, with its include folders joined to the case's folder."""
        folders = tuple(os.path.join(self.folder, each) for each in step.options.include_dirs)
        is_old = self.version == 1
        return dataclasses.replace(step.options, include_dirs=folders, is_for_version_1=is_old)

    def with_settings(self, **settings: Any) -> "Case":
        """Return a copy in which every step has these settings."""
        return self._replace(steps=tuple(step.updated(**settings) for step in self.steps))


def push_assignments(texts: Iterable[str]) -> tuple[str, ...]:
    """Return push constants as NAME=VALUE, splitting any text that is a whole block in JSON."""
    pairs: list[str] = []
    for text in texts:
        if not text.lstrip().startswith("{"):
            pairs.append(text)
            continue
        import json

        try:
            pairs += (
                f"{name}={x if isinstance(x, str) else json.dumps(x)}"
                for name, x in json.loads(text).items()
            )
        except (ValueError, RecursionError) as error:
            raise InputError(f"the push constants are not valid JSON: {error}") from None
    return tuple(pairs)


def is_case_file(path: str) -> bool:
    return path.lower().endswith(".toml")
