"""Fuzz one of our parsers. Nothing but vkrun.Error may come out of them.

usage, with atheris installed:
  python -m tools.fuzz spirv|value|table|npy|case|model|stream|calls [CORPUS] [-max_total_time=S]
"""

import sys

from tests.fuzz_targets import (
    array_file,
    case,
    layer_calls,
    layer_stream,
    model,
    spirv,
    table,
    value,
)

if __name__ == "__main__":
    import atheris

    targets = {"spirv": spirv, "value": value, "table": table, "npy": array_file, "case": case}
    targets |= {"stream": layer_stream, "calls": layer_calls, "model": model}
    target = targets[sys.argv.pop(1)]
    atheris.instrument_all()
    atheris.Setup(sys.argv, lambda data: target(data) and None)
    atheris.Fuzz()
