"""A run, as the command line or a case file spells it. Nothing here is parsed or loaded yet."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vkrun.base.errors import InputError

CASE_SUFFIX = ".vkrun.toml"
VERSION = 2


class Step(NamedTuple):
    """One launch, and what to expect after it."""

    kernel: str
    entry: str | None = None
    args: tuple[str, ...] = ()
    grid: tuple[int, ...] | None = None
    threads: tuple[int, ...] | None = None
    push: tuple[str, ...] = ()
    spec: tuple[str, ...] = ()
    expect: tuple[str, ...] = ()
    rtol: float | None = None
    atol: float | None = None
    ulp: int | None = None
    fast_math: bool = False
    defines: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()
    target_env: str | None = None
    samplers: tuple[str, ...] = ()
    subgroup_size: int | None = None
    pipeline: str | None = None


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
        """A kernel from standard input stays the object that holds its source."""
        return os.path.join(self.folder, step.kernel) if self.folder else step.kernel


def members_of(texts: Iterable[str]) -> tuple[str, ...]:
    """Push constants as NAME=VALUE, where one of the texts may be a whole block in JSON."""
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
