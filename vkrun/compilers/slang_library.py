"""Slang's library as a program, so that a crash in it is only an error.

usage: slang_library.py LIBRARY OPTION... -o FILE
"""

import ctypes
import os
import sys
from pathlib import Path


def main(path: str, *arguments: str) -> None:
    *options, _, output = arguments
    library = ctypes.CDLL(path)
    for name in "spCreateSession", "spCreateCompileRequest", "spGetCompileRequestCode":
        getattr(library, name).restype = ctypes.c_void_p
    library.spGetDiagnosticOutput.restype = ctypes.c_char_p
    session = ctypes.c_void_p(library.spCreateSession(None))
    request = ctypes.c_void_p(library.spCreateCompileRequest(session))
    words = [*map(os.fsencode, [*options, "-whole-program"])]
    listed, size = (ctypes.c_char_p * len(words))(*words), ctypes.c_size_t()
    has_failed = (
        library.spProcessCommandLineArguments(request, listed, len(words)) < 0
        or library.spCompile(request) < 0
    )
    sys.stderr.buffer.write(library.spGetDiagnosticOutput(request) or b"")
    if not has_failed and (code := library.spGetCompileRequestCode(request, ctypes.byref(size))):
        Path(output).write_bytes(ctypes.string_at(code, size.value))


if __name__ == "__main__":
    main(*sys.argv[1:])
