"""Slang's library as a program, so that a crash in it is only an error.

usage: slang_library.py LIBRARY

Each line of standard input is a JSON list: slangc's arguments, ending with "-o" and a file, or else
"--validate" and a file. The answer is whatever the library prints, and then a line with a zero
byte, the exit status and the diagnostics. One process serves all the requests for a kernel, since
Slang takes longer to start than to compile.
"""

import ctypes
import json
import os
import sys
from pathlib import Path


def run_compiler(library: ctypes.CDLL, session: int, words: list[str]) -> tuple[int, str]:
    *options, _, output = words
    request = ctypes.c_void_p(library.spCreateCompileRequest(ctypes.c_void_p(session)))
    encoded = [*map(os.fsencode, [*options, "-whole-program"])]
    listed, size = (ctypes.c_char_p * len(encoded))(*encoded), ctypes.c_size_t()
    has_failed = (
        library.spProcessCommandLineArguments(request, listed, len(encoded)) < 0
        or library.spCompile(request) < 0
    )
    if not has_failed and (code := library.spGetCompileRequestCode(request, ctypes.byref(size))):
        Path(output).write_bytes(ctypes.string_at(code, size.value))
    return int(has_failed), (library.spGetDiagnosticOutput(request) or b"").decode(errors="replace")


def run_validator(folder: Path, module: Path) -> tuple[int, str]:
    """Run the copy of SPIRV-Tools that comes with the compiler. It prints what it finds."""
    validate = ctypes.CDLL(str(min(folder.glob("*slang-glslang*")))).glslang_validateSPIRV
    validate.restype, code = ctypes.c_bool, module.read_bytes()
    return int(not validate(code, len(code) // 4)), ""


def main(path: str) -> None:
    library = ctypes.CDLL(path)
    for name in "spCreateSession", "spCreateCompileRequest", "spGetCompileRequestCode":
        getattr(library, name).restype = ctypes.c_void_p
    library.spGetDiagnosticOutput.restype = ctypes.c_char_p
    session = library.spCreateSession(None)
    for words in map(json.loads, sys.stdin):
        if words[0] == "--validate":
            answer = run_validator(Path(path).parent, Path(words[1]))
        else:
            answer = run_compiler(library, session, words)
        print(f"\n\0{json.dumps(answer)}", flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"Slang's library cannot load, or cannot write its temporary files: {error}")
