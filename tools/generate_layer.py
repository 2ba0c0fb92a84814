"""Write the parts of Vulkan that the layer and its Python side use, from Khronos's vulkan-object.

The layer then builds with no Vulkan headers, and knows extensions that an older system's lack.

usage: python -m tools.generate_layer [OUTPUT_ROOT]
"""

import re
import sys
from pathlib import Path

from tools.generate_vulkan import NOTICE, SCALAR_TYPES, vk

ROOT = Path(__file__).parent.parent
LAYER, PYTHON = Path("runtime_c/layer"), Path("vkrun/devtools/applications")
OWN_NOTICE = NOTICE.replace("generate_vulkan", "generate_layer")
ELEMENTS = {"SFLOAT": "f", "UNORM": "u", "UINT": "u", "SNORM": "i", "SINT": "i", "SRGB": "u"}


def all_constants() -> dict[str, int]:
    items = [field for enum in vk.enums.values() for field in enum.fields]
    items += [flag for bitmask in vk.bitmasks.values() for flag in bitmask.flags]
    return {item.name: item.value for item in [*items, *vk.constants.values()]}


CONSTANTS = all_constants()


def sources(folder: Path, pattern: str) -> str:
    paths = sorted((ROOT / folder).rglob(pattern))
    return "".join(path.read_text() for path in paths if not path.name.startswith("generated_"))


class Header:
    """C declarations in dependency order. A structure that is only pointed to stays opaque."""

    def __init__(self, named: set[str]) -> None:
        self.lines = [f"typedef {base} {name};" for name, base in SCALAR_TYPES.items()]
        self.lines.append("typedef void (*PFN_vkVoidFunction)(void);")
        self._named, self._seen = named, {"PFN_vkVoidFunction", *SCALAR_TYPES}
        self._filled = {"VkAllocationCallbacks"}

    def add(self, name: str, is_pointed_to: bool = False) -> None:
        if name in vk.structs:
            self._add_structure(name, is_pointed_to and name not in self._named)
        elif name not in self._seen and name.startswith(("Vk", "PFN")):
            self._seen.add(name)
            self.lines.append(f"typedef {self._definition(name)};")

    def _definition(self, name: str) -> str:
        if name in vk.handles:
            return f"{'void *' if vk.handles[name].dispatchable else 'uint64_t '}{name}"
        if name in vk.enums:
            return f"int32_t {name}"
        if flags := vk.bitmasks.get(name) or vk.flags.get(name):
            return f"uint{flags.bitWidth}_t {name}"
        command = vk.commands[name.removeprefix("PFN_")]
        self.add(command.returnType)
        return f"{command.returnType} (*{name})({', '.join(map(self._declare, command.params))})"

    def _add_structure(self, name: str, stays_opaque: bool) -> None:
        if name not in self._seen:
            self._seen.add(name)
            keyword = "union" if vk.structs[name].union else "struct"
            self.lines.append(f"typedef {keyword} {name} {name};")
        if not (stays_opaque or name in self._filled):
            self._filled.add(name)
            members = "".join(f" {self._declare(x)};" for x in vk.structs[name].members)
            keyword = "union" if vk.structs[name].union else "struct"
            self.lines.append(f"{keyword} {name} {{{members} }};")

    def _declare(self, member) -> str:
        self.add(member.type, member.pointer)
        text = " ".join(member.cDeclaration.split())
        return re.sub(r"VK_\w+", lambda match: str(CONSTANTS[match[0]]), text)


def header() -> str:
    text = sources(LAYER, "*.[ch]")
    known = {*vk.structs, *vk.handles, *vk.enums, *vk.bitmasks, *vk.flags}
    types = set(re.findall(r"\bVk\w+", text)) & known
    commands = set(re.findall(r"(?:\bX\(|\bHOOK\(|\bPFN_vk)(\w+)", text))
    # The layer reads these through a pointer in another structure, without naming them.
    declarations = Header(types | {"VkApplicationInfo"})
    for name in [
        *sorted(types),
        *sorted(f"PFN_vk{x}" for x in commands if f"vk{x}" in vk.commands),
    ]:
        declarations.add(name)
    used = sorted(set(re.findall(r"\bVK_\w+", text)) & CONSTANTS.keys())
    defines = [f"#define {x} ({CONSTANTS[x]}{'u' * (CONSTANTS[x] >= 1 << 31)})" for x in used]
    lines = [f"/* {OWN_NOTICE} */", "#include <stddef.h>", "#include <stdint.h>"]
    return "\n".join([*lines, *declarations.lines, *defines, ""])


def texel_layout(format_) -> tuple[str, str, str] | None:
    """The element, the order of the channels and their meaning, if all channels are alike."""
    parts = format_.components
    kinds = {(part.bits, part.numericFormat) for part in parts}
    order = "".join(part.type for part in parts)
    if len(kinds) != 1 or format_.packed or format_.compressed or format_.chroma:
        return None
    [(bits, meaning)] = kinds
    is_usable = meaning in ELEMENTS and order in ("R", "RG", "RGBA", "BGRA")
    return (f"{ELEMENTS[meaning]}{bits}", order, meaning) if is_usable else None


def python_module() -> str:
    named = set(re.findall(r"\bvk\.([A-Z]\w+)", sources(PYTHON, "*.py")))
    used = sorted(name for name in named if f"VK_{name}" in CONSTANTS)
    lines = [f'"""{OWN_NOTICE}"""', "", *(f"{x} = {CONSTANTS[f'VK_{x}']}" for x in used)]
    formats = {CONSTANTS[name]: each for name, each in vk.formats.items() if name in CONSTANTS}
    tables = {
        "FORMAT_NAMES: dict[int, str]": {
            n: x.name[len("VK_FORMAT_") :] for n, x in formats.items()
        },
        "# The element, the order of the channels in memory, and their meaning.\n"
        "TEXEL_LAYOUTS: dict[int, tuple[str, str, str]]": {
            n: layout for n, x in formats.items() if (layout := texel_layout(x))
        },
        "# For each plane, by how much its width and its height are divided.\n"
        "PLANE_DIVISORS: dict[int, tuple[tuple[int, int], ...]]": {
            n: tuple((plane.widthDivisor, plane.heightDivisor) for plane in x.planes)
            for n, x in formats.items()
            if x.planes
        },
    }
    for head, rows in tables.items():
        lines += [f"{head} = {{", *(f"    {key}: {value!r}," for key, value in rows.items()), "}"]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT
    for path, content in [
        (root / LAYER / "generated_vulkan.h", header()),
        (root / PYTHON / "generated_vulkan.py", python_module()),
    ]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
