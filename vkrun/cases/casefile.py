"""Reading and writing NAME.vkrun.toml. Users store these: see docs/reference/testing.md."""

import difflib
import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterable
from typing import Any

from vkrun.base import files
from vkrun.base.errors import InputError, UnsupportedError, about, printable, quoted
from vkrun.cases.case import CASE_SUFFIX, VERSION, Case, Step, push_assignments
from vkrun.spirv.host_features import HOST_FEATURES

MAX_FILE_BYTES = 64 << 20
_Table = dict[str, Any]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError("it must be a string")
    return value


def _as_flag_text(value: Any) -> str:
    """Return a TOML number, array or table as the command line would spell it."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_flag_text, value))}]"
    if isinstance(value, dict):
        import json

        return json.dumps(value, default=str)
    return str(value)


def _values(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise InputError('it must be a list, as in ["4xf32=1,2,3,4", "4xf32"]')
    return tuple(map(_as_flag_text, value))


def _pairs(separator: str) -> Callable[[Any], tuple[str, ...]]:
    def read(value: Any) -> tuple[str, ...]:
        if isinstance(value, dict):
            return tuple(f"{name}{separator}{_as_flag_text(item)}" for name, item in value.items())
        return (value,) if isinstance(value, str) else _values(value)

    return read


def _defines(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        value = {
            name: int(item) if isinstance(item, bool) else item for name, item in value.items()
        }
    return _pairs("=")(value)


def _whole_number(value: Any, limit: int = 1 << 62) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise InputError(f"it must be a whole number from 0 to {limit - 1}")
    return value


def _sizes(value: Any) -> tuple[int, ...]:
    if isinstance(value, str) and re.fullmatch(r" *[0-9]{1,18} *(, *[0-9]{1,18} *)*", value):
        value = [int(part) for part in value.split(",")]
    sizes = value if isinstance(value, list) else [value]
    if not 1 <= len(sizes) <= 3:
        raise InputError("it must have one to three sizes")
    return tuple(map(_whole_number, sizes))


def _tolerance(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
        raise InputError("it must be a finite number that is not negative")
    return float(value)


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError("it must be true or false")
    return value


def _host_features(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(each in HOST_FEATURES for each in value):
        raise InputError(f"it must be a list of some of these: {', '.join(HOST_FEATURES)}")
    return tuple(value)


def _buffers(value: Any) -> dict[str, str]:
    if not isinstance(value, dict) or not all(re.fullmatch(r"[\w-]+", name) for name in value):
        raise InputError("it must be a table of plain names and their values")
    return {name: _as_flag_text(item) for name, item in value.items()}


def _tables(value: Any) -> list[_Table]:
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise InputError("it must be one or more tables in double brackets")
    return value


_Readers = dict[str, Callable[[Any], Any]]
_STEP_KEYS: _Readers = {
    "kernel": _text,
    "entry": _text,
    "args": _values,
    "grid": _sizes,
    "threads": _sizes,
    "push": lambda value: push_assignments(_pairs("=")(value)),
    "spec": _pairs("="),
    "expect": _pairs(":"),
    "rtol": _tolerance,
    "atol": _tolerance,
    "ulp": _whole_number,
    "fast_math": _boolean,
    "defines": _defines,
    "include_dirs": lambda value: tuple(map(_text, _values(value))),
    "target_env": _text,
    "samplers": _pairs(":"),
    "subgroup_size": _whole_number,
    "pipeline": _text,
    "addresses": _pairs("="),
    "robust": _boolean,
    "host_features": _host_features,
}
_CASE_KEYS: _Readers = {
    **_STEP_KEYS,
    "name": _text,
    "seed": lambda value: _whole_number(value, 1 << 32),
    "reinterpret": _boolean,
    "allow_unwritten": _values,
    "buffers": _buffers,
    "launch": _tables,
}
_FILE_KEYS: _Readers = {
    **_CASE_KEYS,
    "version": _whole_number,
    "case": _tables,
    "incomplete": _text,
}


def read_cases(path: files.Path) -> list[Case]:
    text = files.read_text(path, MAX_FILE_BYTES)
    with about(files.shown(path)):
        stem = os.path.basename(path).removesuffix(CASE_SUFFIX).removesuffix(".toml")
        return parse_cases(text, stem, os.path.dirname(path))


def parse_cases(text: str, stem: str, folder: str) -> list[Case]:
    """Return the cases in a file's text. `stem` names a lone case, and paths start at `folder`."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {str(error)[:200]}") from None
    version = document.get("version")
    if type(version) is int and VERSION < version < 1 << 63:
        raise InputError(
            f"it has version {version}, and this vkrun reads up to {VERSION}: upgrade vkrun"
        )
    if type(version) is not int or not 1 <= version <= VERSION:
        raise InputError(f"it must start with `version = {VERSION}`, as a number")
    shared = _read(document, _FILE_KEYS)
    if "incomplete" in shared:
        raise UnsupportedError(f"a launch is missing here: {printable(shared['incomplete'])}")
    if "case" not in shared:
        return [_case({"name": stem, **shared}, folder)]
    cases: dict[str, Case] = {}
    for number, table in enumerate(shared["case"], 1):
        with about(f"case {number}"):
            case = _case(_merged({**shared, "name": str(number)}, _read(table, _CASE_KEYS)), folder)
            if cases.setdefault(case.name, case) is not case:
                raise InputError(f"another case is called {quoted(case.name)} too")
    return list(cases.values())


def _read(table: _Table, readers: _Readers) -> _Table:
    values = {}
    for key, value in table.items():
        if key not in readers:
            close = difflib.get_close_matches(key[:40], readers, n=1, cutoff=0.5)
            known = ", ".join(readers)
            hint = f"did you mean {quoted(close[0])}?" if close else f"the keys are: {known}"
            raise InputError(f"the key {quoted(key[:40])} is unknown here; {hint}")
        with about(key):
            try:
                values[key] = readers[key](value)
            except (RecursionError, ValueError):
                raise InputError("it is nested too deeply, or is too long a number") from None
    return values


def _merged(outer: _Table, inner: _Table) -> _Table:
    """Return `outer` overridden by `inner`, whose grid or tolerance replaces all of its kind."""
    for together in {"grid", "threads"}, {"rtol", "atol", "ulp"}:
        if inner.keys() & together:
            outer = {key: value for key, value in outer.items() if key not in together}
    return outer | inner


def _case(values: _Table, folder: str) -> Case:
    defaults = {key: value for key, value in values.items() if key in _STEP_KEYS}
    final = defaults.pop("expect", ())
    steps = []
    for number, table in enumerate(values.get("launch", [{}]), 1):
        with about(f"launch {number}" if "launch" in values else None):
            settings = _merged(defaults, _read(table, _STEP_KEYS))
            if "kernel" not in settings:
                raise InputError("no kernel is given")
            steps.append(Step(settings["kernel"]).updated(**settings))
    steps[-1] = steps[-1]._replace(expect=steps[-1].expect + final)
    if not any(step.expect for step in steps):
        raise InputError("the case expects nothing, so it could never fail: give it an `expect`")
    keys = values.keys() & {"seed", "reinterpret", "allow_unwritten", "version"}
    fields = {key: values[key] for key in keys}
    return Case(values["name"], tuple(steps), values.get("buffers", {}), folder, **fields)


def overridden(step: Step, given: _Table) -> Step:
    """Return the step with the flags `given` applied. Constants are replaced one by one."""
    settings = _merged(step.settings(), given)
    for key in given.keys() & {"push", "spec", "defines"}:
        replaced = set(map(_assigned_name, given[key]))
        settings[key] = (
            *(text for text in step.settings()[key] if _assigned_name(text) not in replaced),
            *given[key],
        )
    for key in given.keys() & {"include_dirs"}:
        settings[key] = (*map(os.path.abspath, given[key]), *step.options.include_dirs)
    settings["samplers"] = step.samplers + given.get("samplers", ())
    return Step(step.kernel).updated(**settings)


def _assigned_name(assignment: str) -> str:
    return assignment.partition("=")[0].strip()


def format_case(case: Case) -> bytes:
    """Return the TOML file for a case of one launch."""
    import tomli_w

    (step,) = case.steps
    table = {"version": VERSION} | _non_default(step.settings(), Step("").settings(), _STEP_KEYS)
    table |= _non_default(
        case._asdict(), Case._field_defaults, ["seed", "reinterpret", "allow_unwritten"]
    )
    if case.buffers:
        table["buffers"] = dict(case.buffers)
    return tomli_w.dumps(table).encode(errors="replace")


def format_incomplete(reason: str) -> bytes:
    """Return a file that stands for a launch which could not be captured, and so never passes."""
    import tomli_w

    return tomli_w.dumps({"version": VERSION, "incomplete": reason}).encode(errors="replace")


def _non_default(values: _Table, defaults: _Table, keys: Iterable[str]) -> _Table:
    return {key: values[key] for key in keys if values[key] != defaults[key]}


def find_case_files(paths: Iterable[str]) -> list[str]:
    found = []
    for path in paths:
        if not os.path.isdir(path):
            found.append(path)
            continue
        for folder, children, names in os.walk(path):
            children[:] = sorted(name for name in children if not name.startswith("."))
            found += [
                os.path.join(folder, name) for name in sorted(names) if name.endswith(CASE_SUFFIX)
            ]
    return found
