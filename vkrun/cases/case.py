"""A run, as the command line or a case file spells it. Nothing here is parsed or loaded yet."""

from collections.abc import Mapping
from typing import NamedTuple

CASE_SUFFIX = ".vkrun.toml"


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


class Case(NamedTuple):
    """Launches that run in order, and the settings that they share."""

    name: str
    steps: tuple[Step, ...]
    buffers: Mapping[str, str]  # Shared between the steps, as $NAME.
    folder: str = ""  # Relative paths start here.
    seed: int = 0
    reinterpret: bool = False
    allow_unwritten: tuple[str, ...] = ()


def is_case_file(path: str) -> bool:
    return path.lower().endswith(".toml")
