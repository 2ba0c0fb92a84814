"""Launches through Kompute's Python package, `kp`."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from vkrun.backends import host
from vkrun.backends.protocol import Pointer, Region, Shader, Stage, Work
from vkrun.backends.target import Target, Triple
from vkrun.base.errors import DeviceError, Error, OutOfMemoryError, UnsupportedError

_INSTALL = "`make run` in vkrun's source folder builds it"
_OBJECTS_PER_MANAGER = 4096
_GRIDS_PER_PLAN = 8
_PLAN_BYTES = 2 << 20  # A guess at a plan's own pipelines and allocations, which are scarce too.
_SHORT_SECONDS = 5e-3  # A launch shorter than Python's switch interval may keep the GIL.
_SPINNING_SECONDS = 3e-4  # Getting the GIL back from a busy thread would take far longer.
_MAX_POLL_SECONDS = 2  # On a GPU the polling must end, since a lost one never sets the flag.
_MAX_UNCACHED_BYTES = 1 << 20  # The host reads uncached memory very slowly.
_SPARE_ALLOCATIONS = 16
_now = time.perf_counter
_logger_methods: list[object] = []


def is_installed() -> bool:
    import importlib.util

    return importlib.util.find_spec("kp") is not None


@functools.cache
def _import_kp() -> Any:
    import gc
    import logging

    # `import kp` calls logging.basicConfig(), which does nothing while there is a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        import kp
    except ImportError as error:
        raise UnsupportedError(f"Kompute cannot be loaded ({error}): {_INSTALL}") from None
    finally:
        logging.root.removeHandler(placeholder)
    # kp's C++ globals hold methods of its logger. We keep references too, so that those are not
    # freed at exit without the GIL, in a host that never shuts Python down.
    _logger_methods.extend(gc.get_referrers(logging.getLogger("kp")))
    return kp


def _as_vkrun_error(error: Exception) -> Error:
    if isinstance(error, MemoryError) or "OutOf" in str(error):
        return OutOfMemoryError(f"the device is out of memory (Kompute: {error})")
    return DeviceError(f"Kompute failed: {error}")


class KomputeSetup(NamedTuple):
    """The facts about the device that Kompute is given, since it crashes if there is none."""

    number: int
    name: str
    target: Target
    uses_host_tensors: bool  # They save a copy, but Kompute gives them no host-read barrier.
    is_dependable: bool  # Whether the device cannot be lost, so that any wait will end.
    may_decline: bool  # Whether to refuse what the other backend would do much better.
    varies_subgroups: bool  # Whether only the other backend gets subgroups of a known size.


class MemoryAdvisor(Protocol):
    """Answers the questions about the device's memory that Kompute cannot."""

    stages_uncached: bool
    max_allocations: int

    def has_room(self, sizes: Sequence[int], on_device: bool) -> bool: ...


class KomputeLauncher:
    """The `Launcher` over one `kp.Manager`."""

    name, title = "kompute", "the kompute backend"
    binds_whole = True
    gains_from_proofs = gains_from_vector_loads = False
    import_threshold = math.inf

    def __init__(self, setup: KomputeSetup, memory: MemoryAdvisor) -> None:
        self.target = setup.target._replace(max_uniform_buffers=0, max_textures={})
        self.kp = _import_kp()
        self.setup, self._memory = setup, memory
        self.is_lost = False
        self.manager: Any
        self._fetch_receipt: Any = None
        self.plans: set[_KomputePlan] = set()
        self.make_room([4] * 3)
        self._open()
        opened = self.manager.get_device_properties()["device_name"]
        if opened != setup.name:
            self.close()
            raise UnsupportedError(
                f"Kompute sees {opened} as device {setup.number}, not {setup.name}"
            )

    def compile(self, shader: Shader) -> "_KomputePipeline":
        if any(slot.descriptors != 1 for slot in shader.slots):
            raise UnsupportedError("it binds no arrays of buffers")
        if shader.uses_subgroups and self.setup.varies_subgroups and self.setup.may_decline:
            raise UnsupportedError("it cannot fix the size of subgroups")
        return _KomputePipeline(shader)

    def prepare(self, regions: Sequence[Region], stages: Sequence[Stage]) -> "_KomputePlan":
        [stage] = stages
        if self.setup.may_decline:
            read_back = sum(size for region in regions for _, size in region.writes)
            if self._memory.stages_uncached and read_back > _MAX_UNCACHED_BYTES:
                raise UnsupportedError("it reads results through uncached memory")
            self.make_room([region.extent for region in regions] or [4])
        return _KomputePlan(self, regions, stage)

    def make_room(self, sizes: Sequence[int]) -> None:
        """Release cached plans until tensors of these sizes fit. Kompute crashes if they do not."""
        on_device = not self.setup.uses_host_tensors
        for kept in self.plans, ():
            tensors = len(sizes) + sum(plan.tensor_count for plan in kept)
            allocations = tensors * (1 + on_device) + _SPARE_ALLOCATIONS
            if allocations <= self._memory.max_allocations and self._memory.has_room(
                sizes, on_device
            ):
                return
            for plan in kept:
                plan.release()
        raise OutOfMemoryError(f"the device has no memory left for {sum(sizes):,} bytes")

    def check_completed(self) -> None:
        """Raise unless all that was submitted has run, and make it valid to read the results.

        Kompute drops every status, so the device must copy a word as a receipt. Kompute's host-read
        barrier names the wrong buffer, but in a later submit it carries all finished writes to the
        host. That is also why the receipt itself may take two tries.
        """
        if self._fetch_receipt is None:
            self.manager.sequence().eval(self.kp.OpTensorSyncDevice([self._receipt]))
            self._fetch_receipt = self.manager.sequence().record(
                self.kp.OpTensorSyncLocal([self._receipt])
            )
        receipt = self._receipt.data()
        receipt[0] = 0
        for _ in range(2):
            self._fetch_receipt.eval()
            if receipt[0]:
                return
        self.is_lost = True
        raise DeviceError("the device was lost: it could not run the kernel")

    def reserve_objects(self, count: int) -> None:
        """Count new objects. A manager never forgets one, so replace it when it has too many."""
        if self._objects > _OBJECTS_PER_MANAGER:
            for plan in self.plans:
                plan.release()
            self._open()
        self._objects += count

    def run_without_gil(self, operations: list[Any]) -> None:
        """Run operations, and let other threads run meanwhile.

        Kompute holds the GIL while it waits, and cannot be asked whether it is done. So a last
        operation copies a word, and Kompute's wait starts only once that word has arrived.
        """
        sequences: list[Any] = []
        awaiting = map(self.kp.Sequence.eval_await, filter(self.kp.Sequence.is_running, sequences))
        self._objects += 1 + len(operations)
        start, word = _now(), self._done_flag
        word[0] = 0
        try:
            for operation in *operations, self._set_done_flag:
                sequences.append(self.manager.sequence())
                sequences[-1].eval_async(operation)  # Given no operation, eval_async would block.
            poll_seconds = math.inf if self.setup.is_dependable else _MAX_POLL_SECONDS
            while not word[0] and (waited := _now() - start) < poll_seconds:
                if waited > _SPINNING_SECONDS:
                    time.sleep(waited / 32)
        finally:
            list(awaiting)  # This is one call into C, which a second interrupt cannot cut short.

    def _open(self) -> None:
        import numpy as np

        self._done_flag: Any = None  # These must be dropped before the manager that they belong to.
        self._set_done_flag: Any = None
        self._receipt: Any = None
        self._fetch_receipt = None
        try:
            self.manager = self.kp.Manager(self.setup.number)
            kind = self.kp.TensorTypes.host
            one, done = (self.manager.tensor_t(np.ones(1, np.uint32), kind) for _ in range(2))
            if not self.setup.uses_host_tensors:
                self._receipt = self.manager.tensor_t(
                    np.ones(1, np.uint32), self.kp.TensorTypes.device
                )
        except RuntimeError as error:
            raise UnsupportedError(f"Kompute cannot open the device: {error}") from None
        self._done_flag, self._set_done_flag = done.data(), self.kp.OpTensorCopy([one, done])
        self._objects = 0

    def close(self) -> None:
        self.manager.destroy()


class _KomputePipeline:
    """A shader that is not compiled yet. Kompute does that in the algorithm that a plan owns."""

    def __init__(self, shader: Shader) -> None:
        self.shader = shader

    def close(self) -> None:
        pass


class _KomputePlan:
    """A `Plan` whose tensors, algorithm and sequence are made when first needed."""

    def __init__(self, launcher: KomputeLauncher, regions: Sequence[Region], stage: Stage) -> None:
        self._launcher, self._regions = launcher, regions
        self._shader, self._ranges = stage.pipeline.shader, stage.ranges
        self.footprint = _PLAN_BYTES + sum(region.extent for region in regions)
        self._is_short = False  # Whether its last run was short enough to wait for with the GIL.
        self.release()
        launcher.plans.add(self)

    def run(self, pointers: Sequence[Pointer], work: Work) -> None:
        grid: Any
        [(_, grid, push)] = work
        try:
            if not (self._is_short and grid == self._grid and push == self._push):
                self._build_operations(grid, push)
            self._staging.load(pointers)
            if self._upload:
                self._upload.eval()
            start = _now()
            if self._is_short:
                (self._sequence or self._record()).eval()
            else:
                self._launcher.run_without_gil(self._operations)
            self._is_short = _now() - start < _SHORT_SECONDS
            if self._upload:
                self._launcher.check_completed()
        except (RuntimeError, MemoryError) as error:
            self.release()
            raise _as_vkrun_error(error) from None
        self._staging.store(pointers)

    @property
    def tensor_count(self) -> int:
        return len(self._tensors)

    def release(self) -> None:
        """Drop every Kompute object. The next run makes them again."""
        self._sequence: Any = None
        self._upload: Any = None
        self._algorithms: dict[Triple, Any] = {}
        self._tensors: list[Any] = []
        self._grid: Triple | None = None
        self._push: bytes | None = None
        self._operations: list[Any] = []

    def close(self) -> None:
        self.release()
        self._launcher.plans.discard(self)

    def _allocate(self) -> None:
        import numpy as np

        launcher = self._launcher
        kinds = launcher.kp.TensorTypes
        kind = kinds.host if launcher.setup.uses_host_tensors else kinds.device
        # Kompute builds no algorithm without a tensor, so a kernel with no buffer gets a spare.
        extents = [region.extent for region in self._regions] or [4]
        launcher.make_room(extents)
        tensors = [launcher.manager.tensor_t(np.zeros(n // 4, np.uint32), kind) for n in extents]
        self._staging = host.Staging()
        for region, tensor in zip(self._regions, tensors, strict=False):
            self._staging.add(region, host.pointer_to(host.address_of(tensor.data())))
        if not launcher.setup.uses_host_tensors:
            # The upload gets its own submit, since a dispatch's barrier orders only its reads.
            self._upload = launcher.manager.sequence()
            self._upload.record(launcher.kp.OpTensorSyncDevice(tensors))
        self._tensors = tensors

    def _build_operations(self, grid: Triple, push: bytes) -> None:
        """Build the operations of a launch that is new, or that was long the last time."""
        import numpy as np

        self._is_short, self._sequence = False, None
        self._launcher.reserve_objects(2 if self._tensors else 3 + len(self._regions))
        kp, manager = self._launcher.kp, self._launcher.manager
        if not self._tensors:
            self._allocate()
        if grid not in self._algorithms:
            if len(self._algorithms) >= _GRIDS_PER_PLAN:
                self._algorithms.clear()
            bound = [self._tensors[each.region] for each in self._ranges] or self._tensors
            # These floats only reserve the space: `algorithm` would convert the real words.
            room = [0.0] * (self._shader.push_bytes // 4)
            self._algorithms[grid] = manager.algorithm(bound, self._shader.code, grid, [], room)
        words = [np.frombuffer(push, np.uint32)] if push else []
        self._operations = [kp.OpAlgoDispatch(self._algorithms[grid], *words)]
        written = [self._tensors[i] for i, region in enumerate(self._regions) if region.writes]
        if self._upload and written:
            self._operations.append(kp.OpTensorSyncLocal(written))
        self._grid, self._push = grid, push

    def _record(self) -> Any:
        sequence = self._launcher.manager.sequence()
        for operation in self._operations:
            sequence.record(operation)
        self._sequence = sequence
        return sequence
