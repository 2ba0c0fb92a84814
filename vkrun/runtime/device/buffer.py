"""Memory that stays on the device."""

import numbers
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from vkrun.backends import host
from vkrun.backends.protocol import Pointer
from vkrun.base.errors import InputError, counted
from vkrun.base.integers import round_up
from vkrun.runtime.arguments.memref import Span, element_of
from vkrun.runtime.arguments.spans import DeviceArray, dtype_of, float8_name_of, view_of
from vkrun.runtime.device.engine import Engine

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Buffer(DeviceArray):
    """An array on a device, from `Device.buffer` or `Device.empty`. It is freed when dropped."""

    def __init__(
        self, engine: Engine, span: Span, shape: tuple[int, ...], dtype: Any, owner: object
    ) -> None:
        """Wrap memory that lives as long as `owner`. Programs get buffers from a `Device`."""
        super().__init__(span, shape)
        self.engine = engine  # This and `span` are for vkrun's own code.
        self._dtype, self._owner = dtype, owner

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return self.span.size

    @property
    def dtype(self) -> Any:
        """The NumPy type of its elements. It is `uint8` if the buffer was made from a size."""
        import numpy as np

        return np.dtype(self._dtype)

    @property
    def address(self) -> int:
        """Its device address, which is valid for as long as the buffer lives."""
        with self.engine.context.using_backend() as backend:
            return backend.address_of(self.span.storage) + self.span.start

    def __getitem__(self, rows: slice) -> "Buffer":
        """Return a view of a range of rows, which shares the buffer's memory.

        Args:
            rows: A slice of the first axis, with no step.
        """
        if not isinstance(rows, slice) or rows.step not in (None, 1) or not self.shape:
            raise InputError("a view of a Buffer is a range of its rows, as in buffer[2:5]")
        try:
            chosen = range(self.shape[0])[rows]
        except TypeError:
            raise InputError("the ends of a view must be whole numbers") from None
        row = self.nbytes // (self.shape[0] or 1)
        start, size = self.span.start + chosen.start * row, len(chosen) * row
        span, shape = self.span._replace(start=start, size=size), (len(chosen), *self.shape[1:])
        return Buffer(self.engine, span, shape, self._dtype, self._owner)

    __iter__ = None  # Else Python would take it for a sequence.

    def numpy(self) -> "NDArray[Any]":
        """Wait for queued work, and return a new array with the contents."""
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
        """Wait for queued work, and copy the contents to the host.

        Args:
            array: A writable array of the same size and type, which may be strided.
        """
        view, engine, span = self._matching_view(array), self.engine, self.span
        if view.readonly:
            raise InputError("the array is read-only")
        scratch = view if view.c_contiguous else bytearray(view.nbytes)
        self._refuse_while_recording()
        with engine.context.using_backend() as backend:
            transfer = _pointer_to(scratch), span.storage, span.start, span.size
            engine.memory.with_room(lambda: backend.read(*transfer))
        if scratch is not view:
            import numpy as np

            strided = np.asarray(view)
            strided[...] = np.frombuffer(scratch, strided.dtype).reshape(strided.shape)

    def write(self, array: object) -> None:
        """Replace the contents, after the work that is queued.

        Args:
            array: An array of the same size and type. It may be changed as soon as this returns.
        """
        view = self._matching_view(array)
        self._refuse_while_recording()
        _upload(self.engine, self.span, view)

    def _matching_view(self, array: object) -> memoryview:
        """Return a view of an array, which must have the buffer's size and type."""
        view, format = view_of(array, "the array")
        given, held = element_of(format, "the array"), element_of(self.span.format, "the buffer")
        if float8_name_of(array) and float8_name_of(self):  # Their formats say only "u8".
            given, held = float8_name_of(array), float8_name_of(self)
        if given and held and given != held:
            raise InputError(f"the array holds {given}; the buffer holds {held}")
        if view.nbytes != self.nbytes:
            raise InputError(
                f"the array has {counted(view.nbytes, 'byte')}; the buffer has {self.nbytes:,}"
            )
        return view

    def _refuse_while_recording(self) -> None:
        if self.engine.queue.recorders.current:
            raise InputError(
                "a buffer cannot be read or written while recording: nothing has run yet"
            )

    def __reduce__(self) -> NoReturn:
        raise InputError("a Buffer cannot be copied or pickled: use device.buffer(buffer.numpy())")

    def __repr__(self) -> str:
        element = element_of(self.span.format, "the buffer") or "u8"
        return f"<vkrun.Buffer {'x'.join([*map(str, self.shape), element])}>"


class _SharedStorage:
    """The storage that a buffer and its views share. It is freed after the last of them."""

    def __init__(self, engine: Engine, size: int) -> None:
        self._lease = engine.lease()
        self.storage = engine.memory.allocate(size, engine.selection.target.max_storage_bytes)
        weakref.finalize(self, engine.memory.free, self.storage).atexit = False


def new_buffer(engine: Engine, source: object) -> Buffer:
    """Return a buffer with a copy of an array, or with `source` zero bytes."""
    if isinstance(source, numbers.Integral) and not isinstance(source, bool):
        return _zeros(engine, int(source), "", (int(source),), "u1")
    view, format = view_of(source, "the source of a buffer")
    element_of(format, "the source of a buffer")
    dtype, allocation = dtype_of(source), _SharedStorage(engine, view.nbytes)
    span = Span(allocation.storage, 0, view.nbytes, format)
    _upload(engine, span, view)
    return Buffer(engine, span, view.shape or (), dtype, allocation)


def from_chunks(engine: Engine, size: int, chunks: Iterable[bytes]) -> Buffer:
    """Return an untyped buffer with some bytes that come in pieces, and add up to `size`."""
    allocation, start = _SharedStorage(engine, size), 0
    for chunk in chunks:
        _upload(engine, Span(allocation.storage, start, len(chunk)), memoryview(chunk))
        start += len(chunk)
    return Buffer(engine, Span(allocation.storage, 0, size), (size,), "u1", allocation)


def empty(engine: Engine, shape: int | Sequence[int], dtype: Any) -> Buffer:
    """Return a buffer with a shape and a type. It holds zeros, so that no old data shows."""
    import numpy as np

    try:
        model = np.broadcast_to(np.zeros((), dtype), shape)  # It takes no memory.
    except (TypeError, ValueError) as error:
        raise InputError(f"a buffer cannot have that shape and type: {error}") from None
    _, format = view_of(model, "the buffer")
    element_of(format, "the buffer")
    return _zeros(engine, model.nbytes, format, model.shape, model.dtype)


def whole_storage(buffer: Buffer) -> Buffer:
    """Return, as untyped bytes, all the memory of which a buffer may be only a view."""
    storage = buffer.span.storage
    assert storage is not None
    return Buffer(buffer.engine, Span(storage, 0, storage.size), (storage.size,), "u1", buffer)


def _zeros(engine: Engine, size: int, format: str, shape: tuple[int, ...], dtype: Any) -> Buffer:
    allocation = _SharedStorage(engine, size)
    with engine.context.using_backend() as backend:
        backend.fill(allocation.storage, 0, round_up(size, 4), b"\0")
    return Buffer(engine, Span(allocation.storage, 0, size, format), shape, dtype, allocation)


def _upload(engine: Engine, span: Span, view: memoryview) -> None:
    data = view if view.c_contiguous else view.tobytes()
    with engine.context.using_backend() as backend:
        transfer = span.storage, span.start, _pointer_to(data), span.size
        engine.memory.with_room(lambda: backend.write(*transfer))


def _pointer_to(data: object) -> Pointer:
    """Return a pointer that does not hold the object.

    Python crashes if it collects a view that cffi still holds, which a traceback can bring about.
    """
    return host.pointer_to(host.address_of(data))
