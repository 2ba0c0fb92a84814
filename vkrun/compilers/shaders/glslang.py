"""GLSL, through glslang."""

import os
import re

from vkrun.base import external, files
from vkrun.compilers.options import Options
from vkrun.compilers.shaders import validation, workspace
from vkrun.compilers.shaders.includes import COMMENT, SourceTree, alias
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Module
from vkrun.spirv.origin import STANDARD_INPUT_NAMES
from vkrun.spirv.parsing import parse

_NEEDS_LATER_SPIRV = r"(?i)not supported for current targeted SPIR-V|requires SPIR-V 1\.[4-6]"
_NOISE = re.compile(r"^(stdin|)$|compilation (errors|terminated)|not generated|Missing entry point")
_VERSION = re.compile(rf"(?:\s|{COMMENT})*+#[ \t]*version[^\n]*\n", re.DOTALL)
_LETTER = re.compile(
    r"`((?!d[89a-f]..`)(?:10|[\da-f])?[\da-f]{2,4})`"
)  # As `_as_ascii` writes one.


def compile_glsl(path: files.Path, text: str, options: Options) -> bytes:
    """Return a valid module compiled from GLSL, or raise with the compiler's messages."""
    tool = external.require("glslangValidator", "glslang", package="glslang-tools")
    tree = SourceTree(path, text, options.include_dirs)
    source = _as_ascii(_with_include_extension(tree.text)).encode()
    with workspace.temporary_folder() as folder:
        tree.write_headers(folder, lambda text, _: _as_ascii(text))
        output = os.path.join(folder, "kernel.spv")
        command = [os.path.abspath(tool), "--stdin", "-S", "comp", "-o", output]
        command += [
            *["-g"] * options.source_lines,
            *(f"-D{_as_ascii(each)}" for each in options.defines),
        ]

        def run(*flags: str) -> tuple[int, str]:
            result = external.run([*command, *flags], source, folder)
            return result.returncode, workspace.report_of("glslang", result)

        # By default the oldest target that will do, since Kompute stops at Vulkan 1.1.
        for target in [options.target_env] if options.target_env else ["vulkan1.1", "vulkan1.3"]:
            status, report = run("--target-env", target)
            if not (status and re.search(_NEEDS_LATER_SPIRV, report)):
                break
        if status:
            raise workspace.compile_error(path, tree.restore_report(_from_ascii(_tidy(report))))
        code = workspace.read_module(output)

        def validate_again() -> str:
            _, report = run("--target-env", target, "--spirv-val")
            return report.partition("SPIRV-Tools Validation Errors")[2]

        validation.require_valid(code, path, "glslang", validate_again)
    if not (options.source_lines or b"`" in code):
        return code
    module = parse(code)
    restored = (
        each.replace(string=_from_ascii(each.string)) if each.opcode == Op.String else each
        for each in module.instructions
    )
    return tree.restore_module(Module(module.version_word, module.bound, restored)).to_bytes()


def _with_include_extension(text: str) -> str:
    """Return the text with includes enabled, as glslc has them. No line changes its number."""
    version = _VERSION.match(text)
    if not (version and re.search(r"#\s*include", text)):
        return text
    following = version[0].count("\n") + 1
    added = f"#extension GL_GOOGLE_include_directive : enable\n#line {following}\n"
    return version[0] + added + text[version.end() :]


def _as_ascii(text: str) -> str:
    """Return the text with each letter outside ASCII as its number between backticks.

    An older glslang corrupts any string with such a letter, and so the module.
    """
    return re.sub(r"[^\0-\x7f]", lambda letter: f"`{ord(letter[0]):x}`", text)


def _from_ascii(text: str) -> str:
    return _LETTER.sub(lambda found: chr(int(found[1], 16)), text)


def _tidy(report: str) -> str:
    """Return glslang's messages without its summaries, and with each place as FILE:LINE."""

    def placed(found: re.Match[str]) -> str:
        return f"{alias(0) if found[1] in STANDARD_INPUT_NAMES else found[1]}:{found[2]}:"

    lines = report.splitlines()
    report = "\n".join([line for line in lines if not _NOISE.search(line.rstrip())] or lines)
    return re.sub(r"(?m)^[A-Z]+: (.+?):(\d+):", placed, report)
