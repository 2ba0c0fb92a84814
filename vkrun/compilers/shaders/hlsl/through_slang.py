"""HLSL through Slang, whose language is nearly the same.

The source is preprocessed and respelled, compiled with vkrun's library, and the module repaired.
"""

import re
import struct
from collections.abc import Sequence

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.compilers.options import Options
from vkrun.compilers.shaders import library, repairs, slang_process, workspace
from vkrun.compilers.shaders.hlsl import bindings, dialect, language, matrices
from vkrun.compilers.shaders.hlsl.tokens import Token, as_source, preprocess
from vkrun.compilers.shaders.includes import SourceTree
from vkrun.compilers.shaders.repairs.arithmetic import follow_hlsl_arithmetic, forbid_contraction
from vkrun.compilers.shaders.repairs.calls import copy_shared_arguments
from vkrun.compilers.shaders.slang_process import SlangProcess
from vkrun.spirv.module import Module

_MACROS = (
    *("__HLSL_VERSION=2021", "__spirv__=1", "__SHADER_STAGE_COMPUTE=5", "__SHADER_TARGET_STAGE=5"),
    *("__SHADER_TARGET_MAJOR=6", "__SHADER_TARGET_MINOR=6", *library.RENAMING_MACROS),
)
_UNKNOWN_ATTRIBUTE = "31000"  # Slang would pass over one, whatever it means.
_OPTIONS = (
    *("-fvk-use-dx-layout", "-preserve-params"),
    *("-warnings-as-errors", _UNKNOWN_ATTRIBUTE),
)
_ROUNDED_OPERAND = re.compile(
    r"(?m)^(\S+): warning.*conversion from '(\w+<)?(half|float|double)\b.* to '(\w+<)?u?int"
)
_TRUNCATION = re.compile(
    r"(?m)^(\S+): warning.*conversion from '(vector|matrix)<\w+(,[\d,]+)>' to '(.*)'"
)


def compile_with(compiler: str, path: files.Path, text: str, options: Options) -> bytes:
    tree = SourceTree(path, text, options.include_dirs)
    has_half, defines = language.split_half_macro(options)
    defines = [*_MACROS, *[f"{language.HALF_MACRO}=1"] * has_half, *defines]
    with slang_process.started(compiler) as slang:
        tokens = preprocess(slang, path, tree, defines)
        words = " ".join(token.text for token in tokens)
        entry, wave_size = language.choose_entry(path, words, options.entry)
        target = options.target_env or slang_process.default_target(words)
        flags = [*_OPTIONS, *["-g1"] * options.source_lines]
        try:
            module = _compile(slang, tokens, has_half, flags, entry, target)
        except InputError as error:
            raise workspace.compile_error(path, tree.restore_report(str(error))) from None
        except RecursionError:
            raise workspace.compile_error(path, "its brackets are nested too deeply") from None
        code = tree.restore_module(language.with_wave_requests(module, wave_size)).to_bytes()
        slang.require_valid(code, path)
    return code


def _compile(
    slang: SlangProcess,
    tokens: list[Token],
    has_half: bool,
    flags: Sequence[str],
    entry: str,
    target_env: str,
) -> Module:
    """Return the repaired module. An error's message names files by their aliases."""
    declared, tokens = bindings.take_declarations(tokens)
    layout, tokens = matrices.take_matrix_layout(dialect.respell(tokens, has_half))
    tokens = [*matrices.with_integer_matrices_by_columns(tokens, layout)]
    source = workspace.write(slang.folder, "source.slang", library.IMPORT + as_source(tokens))
    flags = [*flags, f"-matrix-layout-{layout}-major", source, "-entry", entry]
    parts = library.parts_for_hlsl(token.text for token in tokens)

    def compile_with_parts(*more: str) -> tuple[Module | None, str]:
        parts.extend(more)
        library.write(slang.folder, parts)
        return slang.compile([*flags, "-stage", "compute"], target_env)

    # These parts slow down or cloud the choice of overloads, so they come only on demand.
    module, report = compile_with_parts()
    if module is None and "l-value with a reference" in report:
        module, report = compile_with_parts("mixed_atomics")
    if module is None and re.search(r"(vector|matrix)<", slang_process.errors_in(report)):
        module, report = compile_with_parts("truncation")
        _refuse_truncated_initializers(tokens, report)
    compound = {token.place for token in tokens if token.text in ("+=", "-=", "*=", "/=", "%=")}
    if module and compound & {found[1] for found in _ROUNDED_OPERAND.finditer(report)}:
        module, report = compile_with_parts("compound_assignment")
    if module is None:
        raise InputError(slang_process.errors_in(report))
    module = bindings.number_bindings(repairs.repair_slang(module), declared)
    module = copy_shared_arguments(bindings.with_stable_names(module))
    if any(token.text == "precise" for token in tokens):
        module = forbid_contraction(module)
    literals = [sign * value for value in dialect.unsuffixed_literals(tokens) for sign in (1, -1)]
    rounded = {_as_float(value): value for value in literals}
    return follow_hlsl_arithmetic(module, rounded)


def _refuse_truncated_initializers(tokens: Sequence[Token], report: str) -> None:
    """Refuse a vector that HLSL spreads over the members of a list. Slang would cut it to one."""
    lists = dialect.initializer_places(tokens)
    for found in _TRUNCATION.finditer(report):
        if found[1] in lists and not found[4].endswith(f"{found[3]}>"):
            raise InputError(
                f"{found[1]}: error: Slang cannot spread a {found[2]} over the members of an "
                "initializer list: give each member a value of its own size, or use DXC"
            )


def _as_float(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return value
