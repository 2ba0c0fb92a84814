"""Kernels in the Slang language."""

import os

from vkrun.base import files
from vkrun.base.errors import UnsupportedError
from vkrun.compilers.languages import CompileFlags
from vkrun.compilers.shaders import library, registers, repairs, slang_process, workspace
from vkrun.compilers.shaders.hlsl import bindings
from vkrun.compilers.shaders.hlsl.tokens import preprocess
from vkrun.compilers.shaders.includes import SourceTree, alias


def compile_slang(
    path: files.Path, text: str, flags: CompileFlags, source_lines: bool, entry: str | None
) -> bytes:
    compiler = slang_process.find()
    if compiler is None:
        raise UnsupportedError(f"Slang needs {slang_process.HOW_TO_GET}")
    tree = SourceTree(path, text, flags.include_dirs)
    beside, whole = files.folder_of(path), "\n".join(tree.texts)
    target = flags.target_env or slang_process.default_target(whole)
    options = ["-matrix-layout-column-major", *["-g1"] * source_lines]  # As slangc has them.
    options += [f"-D{each}" for each in (*library.RENAMING_MACROS, *flags.defines)]
    options += [f"-I{each}" for each in (beside, *flags.include_dirs) if each]
    with slang_process.started(compiler) as slang:
        # The other files of a module name the kernel's own, so a copy is the exception.
        source = os.path.abspath(path)
        if tree.includes_anything or not beside:
            tree.write_headers(slang.folder)
            source = workspace.write(
                slang.folder, "source.slang", f'#line 1 "{alias(0)}"\n{tree.text}'
            )
        options += ["-lang", "slang", source]
        if parts := library.parts_for_slang(whole):
            library.write(slang.folder, parts)
            options.append(workspace.write(slang.folder, "import.slang", library.IMPORT))
        options += ["-entry", entry, "-stage", "compute"] if entry else []
        module, report = slang.compile(options, target)
        if module is None:
            report = slang_process.errors_in(report).replace(source, alias(0))
            raise workspace.compile_error(path, tree.restore_report(report))
        module = repairs.repair_slang(module)
        if registers.count_sharers(module):  # Slang's own shifts would override `vk::binding`.
            declared, _ = bindings.take_declarations(preprocess(slang, path, tree, flags.defines))
            module = bindings.number_bindings(module, declared)
        code = tree.restore_module(module).to_bytes()
        slang.require_valid(code, path)
    return code
