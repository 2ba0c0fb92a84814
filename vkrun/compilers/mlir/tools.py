"""Running MLIR's programs and spirv-val, and keeping each stage for `--dump-ir`."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vkrun.base import external, files
from vkrun.base.errors import InputError, UnsupportedError, printable
from vkrun.compilers.mlir import foreign_dialects, pass_lists
from vkrun.compilers.mlir.user_pipeline import whole

_VERSION = 22
_PACKAGE = f"mlir-{_VERSION}-tools"
_NAMES = ["mlir-opt-22", "mlir-opt", *(f"mlir-opt-{version}" for version in (24, 23, 21, 20))]
_EXAMPLE = "'cse,func.func(affine-loop-tile{tile-size=8})'"
_GENERIC = ["--mlir-print-op-generic", "--mlir-print-debuginfo", "--mlir-print-local-scope"]
# The heading that --mlir-print-ir-after-failure prints. Nothing else names the pass.
_FAILED_PASS = re.compile(r"^// -----// IR Dump After .* Failed \(([\w-]+)\)", re.MULTILINE)
# How a spirv-val says that a module is newer than itself.
_TOO_OLD = ("Invalid capability operand", "Unrecognized target env")


class MlirError(InputError):
    """One of MLIR's programs has reported an error. `failed_pass` may name the pass that did."""

    failed_pass: str | None = None


def find_mlir_opt() -> str | None:
    chosen = os.environ.get("VKRUN_MLIR_OPT")
    return external.find(chosen) if chosen else external.find(*_NAMES)


def require_mlir_opt() -> str:
    path = find_mlir_opt()
    if path is not None:
        return path
    if chosen := os.environ.get("VKRUN_MLIR_OPT"):
        raise UnsupportedError(f"VKRUN_MLIR_OPT is {printable(chosen)}, which is not a program")
    raise UnsupportedError(
        f"mlir-opt is not on PATH: install it (Debian: {_PACKAGE}), or set VKRUN_MLIR_OPT"
    )


def companion(name: str) -> str:
    """Return the path of another of MLIR's programs, from beside mlir-opt if it is there."""
    mlir_opt = Path(require_mlir_opt())
    suffixed = mlir_opt.with_name(mlir_opt.name.replace("mlir-opt", name))
    beside = [
        str(each) for each in (mlir_opt.resolve().with_name(name), suffixed) if each != mlir_opt
    ]
    on_path = [each.replace("mlir-opt", name) for each in _NAMES]
    return external.find(*beside) or external.require(*on_path, package=_PACKAGE)


def version_of(path: str) -> tuple[str, int, int]:
    """Return a file's path, size and time. Asking a program for its version would load it."""
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns


def _refuse_if_old(program: str) -> None:
    """Refuse a program from an older MLIR. Ask only after a failure: it does for some files."""
    found = re.search(rb"LLVM version (\d+)\S*", external.run([program, "--version"]).stdout)
    if found and int(found[1]) < _VERSION:
        raise UnsupportedError(
            f"{printable(program)} has failed, and is from {found[0].decode(errors='replace')}; "
            f"vkrun needs MLIR {_VERSION} (Debian: {_PACKAGE}), on PATH or at VKRUN_MLIR_OPT"
        )


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="vkrun-") as folder:
            yield Path(folder)
    except OSError as error:
        raise UnsupportedError(f"cannot run MLIR's tools: {error}") from None


class Tools:
    """The external steps of compiling one file."""

    def __init__(
        self, path: files.Path, dump_folder: files.Path | None, allows_other_dialects: bool = False
    ) -> None:
        self.shown = files.shown(path)
        self._flags = ["--mlir-disable-threading", "--mlir-print-op-on-diagnostic=false"]
        self._flags += ["--allow-unregistered-dialect"] * allows_other_dialects
        self._dump_folder, self.is_dumping = dump_folder, dump_folder is not None
        self._dumped = 0
        self._marker = f"// {os.urandom(16).hex()}"  # It parts modules, and is in none of them.
        self._early, self._scratch = external.EarlyStarts(), contextlib.ExitStack()
        self._next_folder: Path | None = None  # The one that the waiting serialiser will fill.
        if dump_folder is not None:
            files.make_directory(dump_folder)

    def start_parsers(self, text: str) -> None:
        """Start the programs that will read a text, ahead of time. The caller must `close` this."""
        for passes in pass_lists.TO_SCF, *[[]] * ("tensor.pad" in text):
            self._early.start(self._optimiser(passes))

    def start_later_stages(self, text: str) -> None:
        """Start the other programs that compiling a text will probably need."""
        has_linalg = "linalg." in text and "@main()" not in text
        for passes in pass_lists.OF_A_FUNCTION * has_linalg:
            self._early.start(self._optimiser(passes))
        self._next_folder = self._scratch.enter_context(scratch_folder())
        self._early.start(self._serialiser(pass_lists.TO_SPIRV, self._next_folder))
        with contextlib.suppress(UnsupportedError):  # Not every file needs it.
            self._early.start(self._translator())

    def close(self) -> None:
        """End the programs that were started in vain."""
        self._early.close()
        self._scratch.close()

    def dump(self, name: str, contents: str | bytes) -> None:
        """Write a file for `--dump-ir`, if that is given, with a number before its name."""
        if self._dump_folder is not None:
            self._dumped += 1
            data = contents.encode() if isinstance(contents, str) else contents
            files.write_atomically(Path(self._dump_folder, f"{self._dumped:02}-{name}"), data)

    def optimise(self, stage: str | None, text: str, passes: Sequence[str]) -> str:
        """Return the generic form after some of MLIR's passes, and dump it if `stage` names it."""
        result = self.run(self._optimiser(passes), text).decode(errors="replace")
        if stage is not None:
            self.dump(f"{stage}.mlir", result)
        return result

    def users_passes(self, stage: str, text: str, pipeline: str, is_generic: bool = True) -> str:
        """Return the text after the user's pipeline. What that prints goes to standard error."""
        if "\0" in pipeline:
            raise InputError("the pipeline has a NUL character")
        with scratch_folder() as folder:
            command = [require_mlir_opt(), f"--pass-pipeline={whole(pipeline)}", *self._flags]
            command += [*_GENERIC * is_generic, "-o", str(folder / "result.mlir")]
            said = self.run(command, text)
            result = (folder / "result.mlir").read_text("utf-8", errors="replace")
        print(said.decode(errors="replace"), end="", file=sys.stderr)
        self.dump(f"{stage}.mlir", result)
        return result

    def text_of(self, bytecode: bytes | bytearray) -> bytes:
        """Return MLIR's bytecode as text."""
        return self.run(self._mlir_opt([]), bytes(bytecode))

    def serialise(self, text: str, passes: Sequence[str]) -> dict[str, bytes]:
        """Convert every `gpu.module` to SPIR-V, by name."""
        modules, expected, self._next_folder = {}, self._next_folder, None
        with contextlib.nullcontext(expected) if expected else scratch_folder() as folder:
            self.run(self._serialiser(passes, folder), text)
            for path in sorted(folder.rglob("*.mlir")):
                name, dialect = path.parent.name.rpartition("__")[2], path.read_text("utf-8")
                self.dump(f"{name}.mlir", dialect)
                modules[name] = dialect
        return dict(zip(modules, self.translate([*modules.values()]), strict=True))

    def translate(self, modules: list[str]) -> list[bytes]:
        """Serialise each `spirv.module`, in one run: starting it takes longer than its work."""
        marker = f"{self._marker}\n"
        joined = self.run(self._translator(), marker.join(modules)) if modules else b""
        return joined.split(marker.encode())[: len(modules)]

    def validate(self, modules: Mapping[str, bytes]) -> None:
        """Refuse the first of some named modules that spirv-val rejects."""
        for name, code in modules.items():
            self.dump(f"{name}.spv", code)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            [*pool.map(self._validate, modules.values())]

    def _validate(self, code: bytes) -> None:
        minor_version = code[5]
        environment = "vulkan1.3" if minor_version > 3 else "vulkan1.1"
        validator = external.require("spirv-val", package="spirv-tools")
        result = external.run([validator, "--target-env", environment, "-"], code)
        verdict = (result.stderr + result.stdout).decode(errors="replace").strip()
        if result.returncode != 0 and not any(sign in verdict for sign in _TOO_OLD):
            raise InputError(f"{self.shown}: spirv-val rejects the lowered kernel: {verdict}")

    def _optimiser(self, passes: Sequence[str]) -> list[str]:
        return self._mlir_opt(passes, *_GENERIC, "--mlir-print-ir-after-failure")

    def _serialiser(self, passes: Sequence[str], folder: Path) -> list[str]:
        last = "spirv.module(spirv-lower-abi-attrs,spirv-update-vce)"
        # mlir-translate takes a bare spirv.module, and only this prints one on its own.
        printing = ["--mlir-print-ir-after=spirv-update-vce", f"--mlir-print-ir-tree-dir={folder}"]
        return self._mlir_opt(
            [*passes, last], *printing, "--mlir-print-local-scope", "-o", os.devnull
        )

    def _translator(self) -> list[str]:
        splitting = f"--split-input-file={self._marker}", f"--output-split-marker={self._marker}"
        return [
            companion("mlir-translate"),
            "--no-implicit-module",
            "--serialize-spirv",
            *splitting,
        ]

    def _mlir_opt(self, passes: Sequence[str], *flags: str) -> list[str]:
        pipeline = f"--pass-pipeline=builtin.module({','.join(passes)})"
        return [require_mlir_opt(), pipeline, *self._flags, *flags]

    def run(self, command: Sequence[str], text: str | bytes) -> bytes:
        """Return what a program prints for this input, or raise its first error."""
        result = self._early.run(command, text.encode() if isinstance(text, str) else text)
        if result.returncode == 0:
            return result.stdout
        _refuse_if_old(command[0])
        lines = result.stderr.decode(errors="replace").replace("<stdin>", self.shown).splitlines()
        for line in lines:
            if "error: " in line:
                cause = printable(line.replace("error: ", "", 1).removeprefix("<unknown>:0: "))
                if "PassPipeline Parser" in cause:
                    raise InputError(
                        f"{cause.partition('error: ')[2]}; passes look like {_EXAMPLE}"
                    )
                if advice := foreign_dialects.advice_for(cause, self.shown, text):
                    raise InputError(advice)
                error = MlirError(cause if self.shown in cause else f"{self.shown}: {cause}")
                error.failed_pass = next(iter(_FAILED_PASS.findall("\n".join(lines))), None)
                raise error
        said = f": {printable(lines[0])}" if lines else ""
        raise InputError(f"{self.shown}: {command[0]} ended with status {result.returncode}{said}")
