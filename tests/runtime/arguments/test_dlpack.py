"""A tensor that is offered only through DLPack is written only if it is known to be writable."""

import ctypes as c

import ml_dtypes
import numpy as np
import pytest

import vkrun
from tests.support import ADD, compiled

capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)


def struct(**fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields.items())})


Tensor = struct(
    data=c.c_void_p,
    device=c.c_int32 * 2,
    rank=c.c_int32,
    type=c.c_uint8 * 4,
    shape=c.c_void_p,
    strides=c.c_void_p,
    offset=c.c_uint64,
)
Old = struct(tensor=Tensor, owner=c.c_void_p, deleter=c.c_void_p)
New = struct(
    version=c.c_uint32 * 2, owner=c.c_void_p, deleter=c.c_void_p, flags=c.c_uint64, tensor=Tensor
)


class Exporter:
    """With `flags` of None, it knows only the protocol from before version 1."""

    def __init__(self, array, flags=0, device_type=1):
        self.array, self.device = array, (device_type, 0)
        self.sizes = (c.c_int64 * 2)(array.size, array.strides[0] // array.itemsize)
        type_ = (2, 32, 1, 0) if array.dtype == np.float32 else (4, 16, 1, 0)
        at = c.addressof(self.sizes)
        tensor = Tensor(array.ctypes.data, self.device, 1, type_, at, at + 8)
        self.managed = Old(tensor) if flags is None else New((1, 0), flags=flags, tensor=tensor)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        if isinstance(self.managed, Old) and options:
            raise TypeError("it takes no keywords")
        return capsule(
            c.addressof(self.managed), b"dltensor_versioned" if options else b"dltensor", None
        )


class WithArray(Exporter):
    """As PyTorch's and JAX's tensors are."""

    def __array__(self, *_, **options):
        return self.array


def ones(writable=True):
    array = np.ones(8, np.float32)
    array.flags.writeable = writable
    return array


@pytest.fixture
def add(driver):
    return vkrun.load(compiled(ADD))


@pytest.mark.parametrize(
    "tensor",
    [
        Exporter(ones(), flags=1),
        Exporter(ones(), flags=2),
        Exporter(ones(), flags=None),
        WithArray(ones(False), flags=None),
    ],
    ids=["read-only", "a copy", "unversioned", "unversioned and frozen"],
)
def test_what_may_be_read_only_is_only_read(add, tensor):
    add(tensor, tensor, out := ones(), grid=1)
    with pytest.raises(vkrun.InputError, match="read-only"):
        add(out, out, tensor, grid=1)
    assert (out == 2).all() and (tensor.array == 1).all()


@pytest.mark.parametrize(
    "tensor",
    [Exporter(ones(), device_type=3), Exporter(ones()[::2]), WithArray(ones(), flags=None)],
    ids=["pinned", "strided", "unversioned but writable"],
)
def test_what_is_writable_is_written(add, tensor):
    add(ones(), ones(), tensor, grid=1)
    assert (tensor.array == 2).all()


def test_device_memory_is_refused(add):
    with pytest.raises(vkrun.InputError, match="not in CPU memory"):
        add(Exporter(ones(), device_type=2), ones(), ones(), grid=1)


def test_bf16_keeps_its_type(add):
    with pytest.raises(vkrun.InputError, match="holds bf16"):
        add(Exporter(np.ones(8, ml_dtypes.bfloat16)), ones(), ones(), grid=1)


def test_a_parameter_is_read_through_its_detached_tensor(device):
    class Parameter(Exporter):
        requires_grad = True

        def __dlpack__(self, **options):
            raise BufferError("it needs a gradient")

        def detach(self):
            return detached

    detached, total = Exporter(x := np.float32([1, 2, 3])), np.zeros(3, np.float32)
    vkrun.load(compiled(ADD), device=device)(Parameter(x), x, total, grid=1)
    assert total.tolist() == [2, 4, 6]
