"""Memory that stays on the device."""

import numbers
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from vkrun.backends import host
from vkrun.backends.protocol import Backend, IndirectGrid, Pointer, Storage
from vkrun.base.errors import InputError, UnsupportedError, counted
from vkrun.base.integers import round_up
from vkrun.runtime.arguments.memref import Span, element_of
from vkrun.runtime.arguments.spans import Resident, dtype_of, view_of
from vkrun.runtime.device.engine import Engine, EngineOwner

if TYPE_CHECKING:
    from numpy.typing import NDArray


def allocate(engine: Engine, size: int, limit: int, host_visible: bool = False) -> Storage:
    """Storage with undefined contents, which lives until it is passed to `free`."""
    if size < 0:
        raise InputError(f"a buffer cannot have {size} bytes")
    if size > limit:
        raise UnsupportedError(
            f"a buffer of {size:,} bytes is past the limit of {engine.info.name}, {limit:,}"
        )
    with engine.using_backend() as backend:
        storage = engine.with_room(lambda: backend.allocate(size, host_visible))
        engine.lifetimes.storages.add(storage)
        return storage


class Buffer(Resident):
    """Made by `Device.buffer`, and freed when dropped."""

    _whole: "Buffer | None" = None  # A view keeps it alive.

    def __init__(self, device: EngineOwner, source: object) -> None:
        self._engine = engine = device._engine
        self._device: Any = device  # A device closes when nothing refers to it any more.
        self._dtype: Any = "u1"
        if isinstance(source, numbers.Integral) and not isinstance(source, bool):
            source = int(source)
            view, form, size, self.shape = None, "", source, (source,)
        else:
            view, form = view_of(source, "the source of a buffer")
            element_of(form, "the source of a buffer")
            size, self.shape = view.nbytes, view.shape or ()
            self._dtype = dtype_of(source)
        self._storage = allocate(engine, size, engine.selection.target.max_storage_bytes)
        weakref.finalize(self, engine.free, self._storage).atexit = False
        self._span = Span(self._storage, 0, size, form)
        with engine.using_backend() as backend:
            if view is None:
                backend.fill(self._storage, 0, round_up(size, 4), b"\0")
            else:
                self._upload(backend, view)

    @property
    def nbytes(self) -> int:
        return self._span.size

    @property
    def dtype(self) -> Any:
        """The NumPy type of its elements. It is `uint8` if the buffer was made from a size."""
        import numpy as np

        return np.dtype(self._dtype)

    @property
    def address(self) -> int:
        """Its device address, which is valid for as long as the buffer lives."""
        with self._engine.using_backend() as backend:
            return backend.address_of(self._storage) + self._span.start

    def __getitem__(self, rows: slice) -> "Buffer":
        """A view of a range of rows."""
        if not isinstance(rows, slice) or rows.step not in (None, 1) or not self.shape:
            raise InputError("a view of a Buffer is a range of its rows, as in buffer[2:5]")
        try:
            chosen = range(self.shape[0])[rows]
        except TypeError:
            raise InputError("the ends of a view must be whole numbers") from None
        view, row = object.__new__(Buffer), self.nbytes // (self.shape[0] or 1)
        shape = len(chosen), *self.shape[1:]
        view.__dict__ = {**self.__dict__, "_whole": self._root, "shape": shape}
        view._span = self._span._replace(
            start=self._span.start + chosen.start * row, size=len(chosen) * row
        )
        return view

    @property
    def _root(self) -> "Buffer":
        """The buffer that it is a view of, or else itself."""
        return self._whole or self

    __iter__ = None  # Else Python would take it for a sequence.

    def _as_grid(self) -> IndirectGrid:
        span = self._span
        if (
            span.size != 12
            or span.start % 4
            or element_of(span.format, "the grid") not in (None, "u32", "i32")
        ):
            raise InputError(f"a Buffer for a grid holds three u32s; this is {self!r}")
        return IndirectGrid(self._storage, span.start)

    def numpy(self) -> "NDArray[Any]":
        """A new array with the contents, once queued work has run. Bytes, if made from a size."""
        import numpy as np

        array = np.empty(self.shape, self._dtype)
        self.read_into(array)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "NDArray[Any]":
        """Let `numpy.asarray` copy the contents to the host."""
        if copy is False:
            raise ValueError("a Buffer is on the device, so NumPy can only have a copy of it")
        return self.numpy().astype(dtype or self._dtype, copy=False)

    def read_into(self, array: object) -> None:
        """Copy the contents into an array of the same size and type, once queued work has run."""
        view = self._matching(array)
        if view.readonly:
            raise InputError("the array is read-only")
        scratch = view if view.c_contiguous else bytearray(view.nbytes)
        with self._engine.using_backend() as backend:
            self._refuse_while_recording()
            transfer = _pointer_to(scratch), self._storage, self._span.start, self.nbytes
            self._engine.with_room(lambda: backend.read(*transfer))
        if scratch is not view:
            import numpy as np

            strided = np.asarray(view)
            strided[...] = np.frombuffer(scratch, strided.dtype).reshape(strided.shape)

    def write(self, array: object) -> None:
        """Replace the contents, after queued work, with an array of the same size and type."""
        view = self._matching(array)
        with self._engine.using_backend() as backend:
            self._refuse_while_recording()
            self._upload(backend, view)

    def _upload(self, backend: Backend, view: memoryview) -> None:
        data = view if view.c_contiguous else view.tobytes()
        transfer = self._storage, self._span.start, _pointer_to(data), self.nbytes
        self._engine.with_room(lambda: backend.write(*transfer))

    def _matching(self, array: object) -> memoryview:
        view, form = view_of(array, "the array")
        given, held = element_of(form, "the array"), element_of(self._span.format, "the buffer")
        if given and held and given != held:
            raise InputError(f"the array holds {given}; the buffer holds {held}")
        if view.nbytes != self.nbytes:
            raise InputError(
                f"the array has {counted(view.nbytes, 'byte')}; the buffer has {self.nbytes:,}"
            )
        return view

    def _refuse_while_recording(self) -> None:
        if self._engine.recorders.current:
            raise InputError(
                "a buffer cannot be read or written while recording: nothing has run yet"
            )

    def __reduce__(self) -> NoReturn:
        raise InputError("a Buffer cannot be copied or pickled: use device.buffer(buffer.numpy())")

    def __repr__(self) -> str:
        element = element_of(self._span.format, "the buffer") or "u8"
        return f"<vkrun.Buffer {'x'.join([*map(str, self.shape), element])}>"


def empty(device: EngineOwner, shape: int | Sequence[int], dtype: Any) -> Buffer:
    """Return a buffer with a shape and a type. It holds zeros, so that nothing is left over."""
    import numpy as np

    try:
        model = np.broadcast_to(np.zeros((), dtype), shape)  # It takes no memory.
    except (TypeError, ValueError) as error:
        raise InputError(f"a buffer cannot have that shape and type: {error}") from None
    _, form = view_of(model, "the buffer")
    element_of(form, "the buffer")
    buffer = Buffer(device, model.nbytes)
    buffer.shape, buffer._dtype = model.shape, model.dtype
    buffer._span = buffer._span._replace(format=form)
    return buffer


def _pointer_to(data: object) -> Pointer:
    """A bare one. Python crashes on collecting a view that cffi holds, as a traceback may."""
    return host.pointer_to(host.address_of(data))
