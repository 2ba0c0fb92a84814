"""Kernels in the Slang language."""

import os

from vkrun.base import files
from vkrun.base.errors import UnsupportedError
from vkrun.compilers.options import Options
from vkrun.compilers.shaders import library, registers, repairs, slang_process, workspace
from vkrun.compilers.shaders.hlsl import bindings
from vkrun.compilers.shaders.hlsl.tokens import preprocess
from vkrun.compilers.shaders.includes import SourceTree, alias


def compile_slang(path: files.Path, text: str, options: Options) -> bytes:
    """Return a valid module compiled from Slang, with the compiler's known faults repaired."""
    compiler = slang_process.find()
    if compiler is None:
        raise UnsupportedError(f"Slang needs {slang_process.HOW_TO_GET}")
    tree = SourceTree(path, text, options.include_dirs)
    beside, whole = files.folder_of(path), "\n".join(tree.texts)
    target = options.target_env or slang_process.default_target(whole)
    flags = ["-matrix-layout-column-major", *["-g1"] * options.source_lines]  # As slangc has them.
    flags += [f"-D{each}" for each in (*library.RENAMING_MACROS, *options.defines)]
    flags += [f"-I{each}" for each in (beside, *options.include_dirs) if each]
    with slang_process.started(compiler) as slang:
        # The other files of a module name the kernel's own, so a copy is the exception.
        source = os.path.abspath(path)
        if tree.includes_anything or not beside:
            tree.write_headers(slang.folder)
            source = workspace.write(
                slang.folder, "source.slang", f'#line 1 "{alias(0)}"\n{tree.text}'
            )
        flags += ["-lang", "slang", source]
        if parts := library.parts_for_slang(whole):
            library.write(slang.folder, parts)
            flags.append(workspace.write(slang.folder, "import.slang", library.IMPORT))
        flags += ["-entry", options.entry, "-stage", "compute"] if options.entry else []
        module, report = slang.compile(flags, target)
        if module is None:
            report = slang_process.errors_in(report).replace(source, alias(0))
            raise workspace.compile_error(path, tree.restore_report(report))
        module = repairs.repair_slang(module)
        if registers.count_sharers(module):  # Slang's own shifts would override `vk::binding`.
            declared, _ = bindings.take_declarations(preprocess(slang, path, tree, options.defines))
            module = bindings.number_bindings(module, declared)
        code = tree.restore_module(module).to_bytes()
        slang.require_valid(code, path)
    return code
