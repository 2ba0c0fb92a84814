"""One entry point of a module, as the tools that need no device see it."""

import functools

from vkrun.base import files
from vkrun.base.errors import InputError, printable, quoted
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.reflection import reflect
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.interface import EntryPoint, Reflection
from vkrun.spirv.messages import FAIL, MESSAGE_SETS


class KernelModule:
    """A module whose specialization constants and entry point have been chosen."""

    def __init__(self, analysis: Analysis, entry: str | None = None) -> None:
        self.analysis = analysis
        self.reflection = reflect(analysis)
        self.entry = choose_entry(self.reflection, entry)
        self.name = self.entry.name
        self.title = f"kernel {quoted(self.name)}"  # What messages call it.
        self.origin: files.Path | None = None  # The source file that it was compiled from.
        self.subgroup_size: int | None = None  # The size that it requires, if any.
        self.host_features = frozenset[str]()  # Those of `HOST_FEATURES` that its host has.
        self.uses_addresses = "PhysicalStorageBufferAddresses" in self.reflection.capabilities
        imports = analysis.module.find(Op.ExtInstImport)
        self.message_sets = {each.result for each in imports if each.name in MESSAGE_SETS}
        self.has_messages = bool(self.message_sets)  # Whether it prints or asserts.

    @functools.cached_property
    def prints_text(self) -> bool:
        """Whether it has any message other than that of a failed assertion."""
        calls = self.analysis.module.find(Op.ExtInst) if self.has_messages else ()
        return any(each.set in self.message_sets and each.instruction != FAIL for each in calls)


def choose_entry(reflection: Reflection, name: str | None) -> EntryPoint:
    """Return the entry point of this name, or the only one if the name is None."""
    entries = reflection.entry_points
    matches = [entry for entry in entries if name in (None, entry.name)]
    if len(matches) == 1:
        return matches[0]
    known = ", ".join(printable(entry.name) for entry in entries)
    if name is None:
        raise InputError(
            f"the module has several entry points ({known}): choose one with --entry or entry="
        )
    raise InputError(f"the module has no entry point {quoted(str(name))}; it has: {known}")
