"""One entry point of a checked module, with its constants chosen."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from vkrun.backends.descriptors import DESCRIPTOR_KINDS
from vkrun.base.collector import collector_paused
from vkrun.base.errors import InputError, UnsupportedError, quoted
from vkrun.runtime.arguments.parameters import parameter_of
from vkrun.runtime.arguments.textures import chosen_samplers
from vkrun.spirv.analysis.addresses import promised_alignment
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Module, malformed
from vkrun.spirv.origin import is_from_mlir
from vkrun.spirv.parsing import parse
from vkrun.spirv.passes.specialization import specialize, with_one_default
from vkrun.spirv.requests import requests_of

if TYPE_CHECKING:
    from vkrun.spirv.analysis.bounds import Bounds
    from vkrun.spirv.analysis.lane_addresses import LaneAddresses

Spec = Mapping[str, object] | Mapping[int, object] | Mapping[str | int, object]
T = TypeVar("T")
_MAX_DESCRIPTORS = 1 << 16


class Program(KernelModule):
    """A kernel with its samplers and parameters. Loading refuses what no device can run."""

    def __init__(
        self,
        code: bytes | Analysis,
        entry: str | None = None,
        spec: Spec | None = None,
        samplers: Mapping[Any, str] | str | None = None,
        subgroup_size: int | None = None,
        *,
        unifies_defaults: bool = False,
    ) -> None:
        """Load a module. With `unifies_defaults`, a constant declared twice gets one default."""
        analysis = code if isinstance(code, Analysis) else Analysis(parse(code))
        # MLIR packs narrow integers into words, and takes its buffers to be flat.
        self.from_mlir = is_from_mlir(analysis.module, b"" if isinstance(code, Analysis) else code)
        if unifies_defaults:
            analysis = with_one_default(analysis, spec)
        if spec:
            if not isinstance(spec, Mapping):
                raise InputError("spec takes a dict of names or ids, and their values")
            analysis = Analysis(specialize(analysis, dict(spec.items())))
        super().__init__(analysis, entry)
        self.rewrites: dict[Module, Program] = {}  # What instruments have made of it.
        self.widens_accesses = False  # Whether its vectors should move as 64-bit words.
        self.is_from_linalg = False  # Whether vkrun has scheduled it, and checks its lookups.
        self.is_validated = False  # Whether spirv-val accepted it when vkrun compiled it.
        self.uses_matrices = "CooperativeMatrixKHR" in self.reflection.capabilities
        self.samplers = chosen_samplers(self.entry.bindings, samplers)
        self.requests = requests_of(self.analysis.module)
        self.subgroup_size = checked_subgroup_size(subgroup_size) or self.requests.subgroup_size
        capabilities = self.reflection.capabilities
        has_subgroup_ops = any(x.startswith(("GroupNonUniform", "Subgroup")) for x in capabilities)
        self.uses_subgroups = has_subgroup_ops or self.uses_matrices or bool(self.subgroup_size)
        self._refuse_what_cannot_run()
        self.parameters = [
            parameter_of(binding)
            for binding in (*self.entry.bindings, *self.entry.pointers)
            for _ in range((binding.kind != "sampler") * (binding.array_size or 1))
        ]

    def rewritten(self, module: Module) -> "Program":
        """Return the same kernel with the same settings, for a module that was made from it."""
        if module not in self.rewrites:
            with collector_paused():
                program = Program(Analysis(module), self.name, subgroup_size=self.subgroup_size)
            program.samplers, program.origin = self.samplers, self.origin
            program.widens_accesses, program.from_mlir = self.widens_accesses, self.from_mlir
            program.is_from_linalg = self.is_from_linalg
            self.rewrites[module] = program
        return self.rewrites[module]

    def with_log(self, arguments: Sequence[T], log: T) -> tuple[T, ...]:
        """Return the arguments for a rewrite that has added one last binding, for its log."""
        end = len(arguments) - len(self.entry.pointers)
        return (*arguments[:end], log, *arguments[end:])

    @functools.cached_property
    def bounds(self) -> "Bounds":
        # Only large launches need a proof, so the others do not pay for this import.
        from vkrun.spirv.analysis.bounds import Bounds

        return Bounds(self.analysis, self.entry)

    @functools.cached_property
    def lane_addresses(self) -> "LaneAddresses":
        from vkrun.spirv.analysis.lane_addresses import LaneAddresses

        return LaneAddresses(self.analysis, self.entry)

    @functools.cached_property
    def address_alignment(self) -> int:
        return promised_alignment(self.analysis, self.analysis.usage(self.entry.function))

    @functools.cached_property
    def can_add_by_swapping(self) -> bool:
        from vkrun.spirv.passes.float_atomics import without_float_additions

        try:
            return bool(without_float_additions(self.analysis))
        except UnsupportedError:
            return False

    def _refuse_what_cannot_run(self) -> None:
        bindings = self.entry.bindings
        for binding in bindings:
            if binding.kind not in DESCRIPTOR_KINDS:
                name = f" ({quoted(binding.name)})" if binding.name else ""
                raise UnsupportedError(
                    f"{self.title} has a {binding.kind.replace('_', ' ')} at set {binding.set} "
                    f"binding {binding.binding}{name}; vkrun does no ray tracing"
                )
            image = binding.image if binding.is_used else None
            if image and (image.compares_depth or image.dimension in ("other", "multisampled")):
                raise UnsupportedError(
                    f"set {binding.set} binding {binding.binding} of {self.title} is a depth "
                    "image, a multisampled one or an attachment, which only drawing can fill"
                )
        if sum(binding.array_size or 1 for binding in bindings) > _MAX_DESCRIPTORS:
            raise UnsupportedError(f"{self.title} has more than {_MAX_DESCRIPTORS:,} buffers")
        if any(binding.array_size == 0 for binding in bindings):
            raise malformed("an array of buffers has a length of 0")
        if 0 in self.entry.local_size:
            raise InputError(
                f"{self.title} has a local size of {self.entry.local_size}; none may be 0"
            )


def checked_subgroup_size(size: Any) -> int | None:
    if size not in (None, *(1 << power for power in range(8))):
        raise InputError(f"the subgroup size must be a power of two up to 128; got {size!r}")
    return None if size is None else int(size)
