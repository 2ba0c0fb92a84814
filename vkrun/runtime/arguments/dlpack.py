"""Reading a DLPack tensor. NumPy's own reader would not tell us whether it may be written."""

import ctypes
from typing import Any

import numpy as np

from vkrun.base.errors import InputError

_ON_THE_HOST = 1, 3, 11  # Plain memory, and memory that CUDA or ROCm has pinned.
_READ_ONLY, _IS_A_COPY = 1, 2
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT = 4
_Sizes = ctypes.POINTER(ctypes.c_int64)
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    """The struct of this name in dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "rank")),
        *((name, ctypes.c_uint8) for name in ("code", "bits")),
        ("lanes", ctypes.c_uint16),
        *((name, _Sizes) for name in ("shape", "strides")),
        ("offset", ctypes.c_uint64),
    )


_OWNER = ("context", ctypes.c_size_t), ("deleter", ctypes.c_size_t)


class _Unversioned(ctypes.Structure):
    """The protocol before 1.0, which cannot say that memory is read-only."""

    _fields_ = (("tensor", _DLTensor), *_OWNER)


class _Versioned(ctypes.Structure):
    """The protocol from 1.0 on."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        *_OWNER,
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


class _ArrayInterface:
    """A tensor in NumPy's array interface. Its capsule frees it when the array is dropped."""

    def __init__(self, capsule: object, tensor: _DLTensor, is_writable: bool) -> None:
        self._capsule = capsule
        kind, item = "u" if tensor.code == _BFLOAT else _KINDS.get(tensor.code), tensor.bits // 8
        if kind is None or tensor.lanes != 1 or tensor.bits % 8:
            raise BufferError(f"its type (code {tensor.code}, {tensor.bits} bits) is not supported")
        strides = tensor.strides[: tensor.rank] if tensor.strides else None
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data + tensor.offset or id(self), not is_writable),  # It may be empty.
            "typestr": f"={kind}{item}",
            "shape": tuple(tensor.shape[: tensor.rank]),
            "strides": tuple(item * each for each in strides) if strides else None,
        }


def view_of(exporter: Any, what: str) -> tuple[memoryview, str]:
    """Return a view of the tensor, and the format of its elements."""
    try:
        if getattr(exporter, "requires_grad", False):
            exporter = exporter.detach()  # PyTorch exports no parameter, but this has its memory.
        if exporter.__dlpack_device__()[0] not in _ON_THE_HOST:
            raise BufferError("it is not in CPU memory")
        try:
            capsule = exporter.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = exporter.__dlpack__()
        managed = _opened(capsule)
        interface = _ArrayInterface(capsule, managed.tensor, _is_writable(exporter, managed))
        view = np.asarray(interface).data
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{what} cannot be shared through DLPack: {error}") from None
    return view, "bf16" if managed.tensor.code == _BFLOAT else view.format


def _opened(capsule: object) -> _Versioned | _Unversioned:
    if _name_of(capsule) != b"dltensor_versioned":
        return _Unversioned.from_address(_pointer_in(capsule, b"dltensor"))
    managed = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
    if managed.version[0] != 1:
        raise BufferError(f"it has version {managed.version[0]} of the protocol, not 1")
    return managed


def _is_writable(exporter: Any, managed: _Versioned | _Unversioned) -> bool:
    """Return whether a tensor may be written. The old protocol does not say, so NumPy must."""
    if isinstance(managed, _Versioned):
        return not managed.flags & (_READ_ONLY | _IS_A_COPY)
    own = np.zeros(1).__dlpack__()
    if managed.deleter == _opened(own).deleter:
        return True  # NumPy exports only writable arrays in that way.
    if not hasattr(exporter, "__array__") or managed.tensor.code == _BFLOAT:
        return False
    array = np.asarray(exporter)
    address = managed.tensor.data + managed.tensor.offset
    return bool(array.flags.writeable and array.ctypes.data == address)
