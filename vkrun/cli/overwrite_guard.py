"""Making sure, before any work, that no output of a command replaces a file that it needs."""

import argparse
import os
from collections.abc import Iterable, Iterator

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.cases import paths
from vkrun.cases.case import Case, is_case_file
from vkrun.compilers import languages
from vkrun.compilers.options import Options

# The names that --dump-ir gives its files.
_DUMPED = (
    *(f"[0-9][0-9]*-*.{suffix}" for suffix in ("mlir", "spv", "txt")),
    "before.mlir",
    "after.mlir",
)


def check_outputs(arguments: argparse.Namespace, case: Case, kernel: str) -> None:
    """Refuse output flags that name a file of `case`. `kernel` may be the file that holds it."""
    outputs = [
        *(("--out", path) for text in arguments.out for path in paths.paths_in(text)),
        ("--save-case", getattr(arguments, "save_case", None)),
        ("--plot", getattr(arguments, "plot", None)),
        *dumped_files(arguments.dump_ir),
    ]
    named = [(flag, path) for flag, path in outputs if path]
    refuse_overwriting(named, _files_of_run(case, kernel))


def dumped_files(folder: str | None) -> list[tuple[str, str]]:
    """Return ("--dump-ir", path) for each file in the folder that a dump may replace."""
    if folder is None:
        return []
    import glob

    return [
        ("--dump-ir", os.path.join(folder, name))
        for pattern in _DUMPED
        for inner in ("", "reference")
        for name in glob.glob(os.path.join(inner, pattern), root_dir=folder)
    ]


def refuse_overwriting(
    outputs: Iterable[tuple[str, str]], needed: Iterable[tuple[str, str]]
) -> None:
    """Refuse an output (a flag and a path) that is a needed file (a role and a path).

    Files are compared by identity, so links and other spellings of a path count.
    """
    replaced = {files.identity_of(path): (flag, path) for flag, path in outputs}
    replaced.pop(None, None)
    for role, path in needed if replaced else ():
        if output := replaced.get(files.identity_of(path)):
            is_renamed = os.path.abspath(path) != os.path.abspath(output[1])
            raise InputError(
                f"{output[0]} would overwrite {files.shown(output[1])}, which is the {role}"
                f"{f' {files.shown(path)}' * is_renamed}: choose another name"
            )


def sources_of(kernel: str, options: Options) -> Iterator[tuple[str, str]]:
    """Yield the role and the path of each file that compiling a kernel may read."""
    from vkrun.compilers import dependencies

    yield "kernel", kernel
    yield from (("input", path) for path in dependencies.files_of_pipeline(options.pipeline or ""))
    if not languages.has_functions(kernel):
        for path in dependencies.possible_headers(kernel, options.defines, options.include_dirs):
            yield "header", path


def _files_of_run(case: Case, kernel: str) -> Iterator[tuple[str, str]]:
    """Yield the role and the path of each file that the run needs, or its case file refers to."""
    cases = [case]
    if is_case_file(kernel):
        from vkrun.cases import casefile

        yield "case file", kernel
        cases += casefile.read_cases(kernel) if os.path.isfile(kernel) else []
    for each in cases:
        yield from ((role, path) for path, role in paths.data_files(each).items())
        for step in each.steps:
            yield from sources_of(each.path_of(step), each.options_of(step))
