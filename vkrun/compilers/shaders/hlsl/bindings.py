"""The binding numbers of a kernel that Slang has compiled."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vkrun.compilers.shaders.hlsl.tokens import Token, outermost, statements, text_at
from vkrun.compilers.shaders.registers import SHIFTS, Place, first_free, places_of
from vkrun.compilers.shaders.repairs import counters
from vkrun.spirv.generated_grammar import Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction, Module

_GLOBALS = "globalParams"  # Slang's block of uniforms outside any cbuffer.
_STABLE_NAMES = {_GLOBALS: "$Global", "__member0": "@data"}
_USED_AS_STORAGE = 2  # An operand of OpTypeImage.


class GlobalName(NamedTuple):
    """What the source says of a global name."""

    order: int
    register: str | None = None  # Its letter, unless `vk::binding` overrides it.
    is_placed: bool = False  # By a register or by `vk::binding`.
    counter_binding: int | None = None


def take_declarations(tokens: Sequence[Token]) -> tuple[dict[str, GlobalName], list[Token]]:
    """Return the global names, and the tokens without `vk::counter_binding`, which Slang lacks."""
    declared, kept = dict[str, GlobalName](), list[Token]()
    for statement in statements(tokens):
        words = [each.text for each in statement]
        if "struct" in words[:1] or not (indices := [*outermost(statement)]):
            kept += statement
            continue
        head = words[: indices[-1]]
        counter = re.search(r"\bvk :: counter_binding \( (\d+) \)", " ".join(head))
        has_binding = "vk :: binding (" in " ".join(head)
        for index in indices:
            if text_at(statement, index + 1) in ("[", ":", ",", ";", "=", "{"):
                rest = " ".join(head[index + 1 :])
                found = re.match(r"(?:\[[^\]]*\] )*: register \( (?:([tubsTUBS])\d|space)", rest)
                letter = found[1].lower() if found and found[1] and not has_binding else None
                number = int(counter[1]) if counter else None
                each = GlobalName(len(declared), letter, has_binding or bool(letter), number)
                declared.setdefault(words[index], each)
        if counter:
            text = " ".join(words).replace(f"{counter[0]} ,", "").replace(f", {counter[0]}", "")
            statement = statement[0].spelled(text.replace(f"[ [ {counter[0]} ] ]", ""))
        kept += statement
    return declared, kept


def number_bindings(module: Module, declared: dict[str, GlobalName]) -> Module:
    """Return the module with the bindings that the docs promise.

    A register's number is its binding, in a range for its kind if two kinds would clash. The
    other resources that the kernel uses take the free bindings, in the order of the source, and
    those that it does not use are dropped.
    """
    given = places_of(module)
    names = {variable: module.name(variable) or str(variable) for variable in given}
    views = {name: variable for variable, name in names.items()}
    found = {name: _declaration(module, variable, declared) for name, variable in views.items()}

    def placed(shifts: dict[str, int]) -> Iterator[tuple[str, Place]]:
        for name, each in found.items():
            group, number = given[views[name]]
            if name.endswith(counters.SUFFIX):
                if each.counter_binding is not None:
                    yield name, (group, each.counter_binding)
            elif each.is_placed:
                yield name, (group, number + shifts.get(each.register or "", 0))

    shifts = max({}, SHIFTS, key=lambda shifts: len({place for _, place in placed(shifts)}))
    places = dict(placed(shifts))
    ids = {x for body in module.functions.values() for each in body for x in each.used_ids}
    used = {names[variable] for variable in ids & names.keys()}
    for name in sorted(used - places.keys(), key=lambda name: (found[name].order, name)):
        start = shifts.get(_register_kind(module, views[name]), 0)
        places[name] = first_free([*places.values()], given[views[name]][0], start)

    dropped = {variable for variable, name in names.items() if name not in places}

    def renumbered() -> Iterator[Instruction]:
        for each in module.instructions:
            variable = each.target if each.opcode in (Op.Decorate, Op.Name) else each.result
            if each.opcode == Op.EntryPoint:
                yield each.replace(interface=tuple(x for x in each.interface if x not in dropped))
            elif variable not in names:
                yield each
            elif variable in dropped:
                continue
            elif each.opcode == Op.Decorate and each.decoration == Decoration.Binding:
                yield each.replace(parameters=places[names[variable]][1])
            else:
                yield each

    return Module(module.version_word, module.bound, renumbered())


def with_stable_names(module: Module) -> Module:
    """Return the module with the names that users' files have for what the source leaves unnamed.

    Those are the block of uniforms outside any cbuffer, and the array inside a structured buffer.
    """
    renamed = (
        each.replace(name=_STABLE_NAMES[each.name])
        if each.opcode in (Op.Name, Op.MemberName) and each.name in _STABLE_NAMES
        else each
        for each in module.instructions
    )
    return Module(module.version_word, module.bound, renamed)


def _declaration(module: Module, variable: int, declared: dict[str, GlobalName]) -> GlobalName:
    """Return a variable's declaration. Slang joins namespaces and members to a name with dots."""
    name = module.name(variable) or ""
    if name in (_GLOBALS, "entryPointParams"):
        first = declared.get(module.name(module.pointee(variable), 0) or "")
        return GlobalName(first.order if first else len(declared))
    known = [
        declared[part] for part in name.removesuffix(counters.SUFFIX).split(".") if part in declared
    ]
    imported = GlobalName(len(declared), _register_kind(module, variable), is_placed=True)
    return max(known, key=lambda each: each.is_placed, default=imported)


def _register_kind(module: Module, variable: int) -> str:
    descriptor = module.define(module.pointee(variable))
    while descriptor.opcode in (Op.TypeArray, Op.TypeRuntimeArray):
        descriptor = module.define(descriptor.element_type)
    if descriptor.opcode == Op.TypeSampler:
        return "s"
    if descriptor.opcode != Op.TypeStruct:
        is_stored = descriptor.opcode == Op.TypeImage and descriptor.sampled == _USED_AS_STORAGE
        return "u" if is_stored else "t"
    is_uniform = module.storage_class(variable) == StorageClass.Uniform
    if is_uniform and module.has(descriptor.result, Decoration.Block):
        return "b"
    return "t" if module.has(variable, Decoration.NonWritable) else "u"
