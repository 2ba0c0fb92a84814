"""The other files that compiling a source may read, found without running its compiler."""

import os
import re
from collections.abc import Iterator, Sequence

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.spirv.parsing import MAX_MODULE_BYTES

# A macro counts too, since `#include TABLE` may follow it.
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:include|define)\b.*", re.MULTILINE)
_FILE_NAME = re.compile(r'"([^"\n]+)"|<([^<>\n]+)>')
_SLANG_IMPORT = re.compile(r'\b(?:import|__include)\s+(?:"([^"\n]+)"|([\w.]+))\s*;')


def possible_headers(
    path: files.Path, defines: Sequence[str], include_dirs: Sequence[str]
) -> Iterator[str]:
    """Yield each file that a GLSL, HLSL or Slang source may include or import, at any depth.

    It errs towards too many: conditions are not evaluated, and every folder is searched.
    """
    folders = dict.fromkeys(filter(None, [files.folder_of(path), *include_dirs]))
    names = [*_names_in("".join(f"#define {each}\n" for each in defines)), *_named_by(path)]
    seen = set()
    while names:
        name = names.pop()
        for header in [os.path.join(folder, name) for folder in folders]:
            if (identity := files.identity_of(header)) and identity not in seen:
                seen.add(identity)
                folders[os.path.dirname(header)] = None
                names += _named_by(header)
                yield header


def _named_by(path: files.Path) -> list[str]:
    if not (isinstance(path, files.Inline) or os.path.isfile(path)):
        return []  # A pipe can be read only once.
    try:
        return list(_names_in(files.read_text(path, MAX_MODULE_BYTES)))
    except InputError:
        return []  # The compiler will report it, if it does read this file.


def _names_in(text: str) -> Iterator[str]:
    for line in _DIRECTIVE.findall(text):
        yield from map("".join, _FILE_NAME.findall(line))
    for file, module in _SLANG_IMPORT.findall(text):
        stem = file.removesuffix(".slang") or module.replace(".", "/")
        yield from (f"{each}.slang" for each in (stem, stem.replace("_", "-")))


def files_of_pipeline(pipeline: str) -> list[str]:
    """Return the files that the options of MLIR passes name, such as a transform library."""
    return [word for word in re.split(r"""[\s{}(),="']+""", pipeline) if os.path.isfile(word)]
