"""Running Slang: slangc where it is on PATH, or else the library that SlangPy comes with."""

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from vkrun.base import external, files
from vkrun.base.errors import UnsupportedError
from vkrun.compilers.languages import TARGET_ENVS
from vkrun.compilers.shaders import slang_library, validation, workspace
from vkrun.spirv.module import Module
from vkrun.spirv.parsing import parse

HOW_TO_GET = "slangc on PATH, or pip install slangpy"
_OUTPUT = "kernel.spv"
# A diagnostic of a current Slang: its title, its place, the source line, and a label under that.
_DIAGNOSTIC = re.compile(
    r"^(?P<severity>[a-z ]+)(\[E?\d+\])?: (?P<title>.*)\n *--> (?P<place>.*:\d+):\d+\n"
    r"(?:[ \d]*\|[^^\n]*\n|[ \d]+\| .*\n(?= *\|))*"
    r"(?: *\| *\^+ ?(?P<label>.*)\n)?(?:[ \d]*\|.*\n)*-+'$",
    re.MULTILINE,
)


def find() -> str | None:
    """Return the path of slangc, or else of SlangPy's compiler library."""
    if program := external.find("slangc"):
        return os.path.abspath(program)
    package = importlib.util.find_spec("slangpy")
    folders = package.submodule_search_locations if package else None
    found = [each for folder in folders or () for each in Path(folder).glob("*slang-compiler.*")]
    return str(min(found)) if found else None


class SlangProcess:
    """The compiler, at work in a temporary folder."""

    def __init__(self, compiler: str, folder: str, server: subprocess.Popen[bytes] | None) -> None:
        self._compiler, self.folder, self._server = compiler, folder, server

    def preprocess(self, options: Sequence[str]) -> tuple[str | None, str]:
        """Return the tokens of a file, or None after a failure, and the diagnostics."""
        result = self._run([*options, "-E", *["-o", _OUTPUT] * bool(self._server)])
        # Slang's status is 0 even after an #error.
        if result.returncode or re.search(rb"(?m)^(\S.*\): )?(fatal )?error\b", result.stderr):
            result.stdout = b""
            return None, _tidy(workspace.report_of("Slang", result))
        return result.stdout.decode(errors="replace"), ""

    def compile(self, options: Sequence[str], target_env: str) -> tuple[Module | None, str]:
        """Return the module, or None after a failure, and the diagnostics, a line for each."""
        version = TARGET_ENVS[target_env].replace(".", "_")
        target = ["-target", "spirv", "-profile", f"spirv_{version}", "-fvk-use-entrypoint-name"]
        output = Path(self.folder, _OUTPUT)
        output.unlink(missing_ok=True)
        result = self._run([*target, "-O0", *options, "-o", _OUTPUT])
        report = _tidy(workspace.report_of("Slang", result))
        if result.returncode or not output.exists():
            return None, report if result.returncode else "error: it has no entry point"
        return validation.without_source_text(parse(workspace.read_module(output))), report

    def require_valid(self, code: bytes, path: files.Path) -> None:
        def validate_again() -> str | None:
            Path(self.folder, _OUTPUT).write_bytes(code)
            result = self._run(["--validate", _OUTPUT])
            return workspace.report_of("Slang", result) if result.returncode else None

        validation.require_valid(code, path, "Slang", validate_again if self._server else None)

    def _run(self, words: list[str]) -> subprocess.CompletedProcess[bytes]:
        server = self._server
        if server is None:
            return external.run([self._compiler, *words], folder=self.folder)
        assert server.stdin and server.stdout
        with contextlib.suppress(BrokenPipeError):  # What it has printed says why it ended.
            server.stdin.write(json.dumps(words).encode() + b"\n")
            server.stdin.flush()
        printed: list[bytes] = []
        for line in server.stdout:
            if line.startswith(b"\0"):
                status, report = json.loads(line[1:])
                return subprocess.CompletedProcess(
                    words, status, b"".join(printed), report.encode()
                )
            printed.append(line)
        result = subprocess.CompletedProcess(words, server.wait(), b"".join(printed), b"")
        if result.returncode > 0:
            said = workspace.shown_lines(workspace.report_of("Slang", result))
            raise UnsupportedError(said)
        return result


@contextlib.contextmanager
def started(compiler: str) -> Iterator[SlangProcess]:
    """Yield the compiler that `find` has given, with an empty folder to work in."""
    with workspace.temporary_folder() as folder:
        if Path(compiler).stem == "slangc":
            yield SlangProcess(compiler, folder, None)
            return
        # With -u, what the library prints through C's stdio comes at once.
        command = [sys.executable, "-I", "-S", "-u", slang_library.__file__]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [*command, compiler], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, cwd=folder
        ) as server:
            try:
                yield SlangProcess(compiler, folder, server)
            finally:
                server.kill()
                with contextlib.suppress(BrokenPipeError):
                    server.communicate()


def default_target(text: str) -> str:
    """Return the oldest target that will do for a source, since Kompute stops at Vulkan 1.1.

    For that target, Slang turns an atomic load, store or exchange in a buffer into a plain access.
    """
    has_methods = re.search(r"\bAtomic\b", text) and re.search(
        r"\.\s*(load|store|exchange)\b", text
    )
    return "vulkan1.2" if has_methods or "InterlockedExchange" in text else "vulkan1.1"


def errors_in(report: str) -> str:
    """Return a report without its warnings, unless it has nothing else."""
    return re.sub(r"(?m)^(.*:\d+: )?warning\b.*$", "", report).strip() or report


def _tidy(report: str) -> str:
    """Return each diagnostic on one line, which starts with FILE:LINE."""

    def one_line(found: re.Match[str]) -> str:
        return f"{found['place']}: {found['severity']}: {found['label'] or found['title']}"

    report = _DIAGNOSTIC.sub(one_line, report)
    return re.sub(r"(?m)^(\S.*?)\((\d+)\): ", r"\1:\2: ", report)  # As an older Slang has them.
