"""Write docs/reference/api.md from the signatures and docstrings of the public functions.

From the repository's root: python -m tools.generate_api
It refuses a function that leaves an argument undocumented. A test fails if the page has drifted.
"""

import inspect
import re
from pathlib import Path

import vkrun
import vkrun.mgpu
import vkrun.testing
from vkrun.runtime.functions.mlir_function import MlirFunction
from vkrun.runtime.kernels.kernel import Kernel

PAGE = Path(__file__).parents[1] / "docs/reference/api.md"
HEAD = """# Python API

Every public name, with its arguments. [Python](python.md) says how they behave together.

<!-- `python -m tools.generate_api` writes this page from the docstrings. -->"""
MADE_BY_A_DEVICE = vkrun.Buffer, vkrun.Graph
OPERATORS = "__call__", "__getitem__"


def entry(name, thing, has_arguments=True):
    """Return the section for a function, a class or a property."""
    summary, _, listed = (inspect.getdoc(thing) or "").partition("\n\nArgs:\n")
    rows = [" ".join(x.split()).split(": ", 1) for x in re.split(r"\n(?=    \S)", listed) if x]
    parameters = inspect.signature(thing).parameters if has_arguments else {}
    own = [x.replace(annotation=x.empty) for x in parameters.values() if x.name != "self"]
    documented = [each.lstrip("*") for names, _ in rows for each in names.split(", ")]
    if not summary or documented != [x.name for x in own]:
        raise ValueError(f"the docstring of {name} must describe it, and each argument in order")
    call = str(inspect.Signature(own)) if has_arguments else ""
    table = ["", "| Argument | Meaning |", "|---|---|"] * bool(rows)
    table += (f"| `{names}` | {meaning} |" for names, meaning in rows)
    return "\n".join([f"### `{name}{call}`", "", summary, *table])


def entries(name, thing):
    """Yield the section for a public name, and those for the members of a class."""
    is_an_error = inspect.isclass(thing) and issubclass(thing, Exception)
    yield entry(name, thing, not (is_an_error or thing in MADE_BY_A_DEVICE))
    for key, member in inspect.getmembers(thing) if inspect.isclass(thing) else ():
        is_public = key in OPERATORS or not key.startswith("_")
        if is_public and (inspect.isfunction(member) or isinstance(member, property)):
            yield entry(f"{name}.{key}", member, inspect.isfunction(member))


def page():
    names = sorted(vkrun.__all__, key=lambda x: (x.endswith(("Error", "Warning")), x[0].isupper()))
    sections = [HEAD, "## vkrun"]
    sections += (each for name in names for each in entries(name, getattr(vkrun, name)))
    sections += "## What `load` returns", entry("kernel", Kernel.__call__)
    sections += [entry("mlir_function", MlirFunction.__call__)]
    sections += "## vkrun.testing", entry("assert_close", vkrun.testing.assert_close)
    sections += "## vkrun.mgpu", vkrun.mgpu.__doc__
    sections += (entry(name, getattr(vkrun.mgpu, name)) for name in vkrun.mgpu.__all__)
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
