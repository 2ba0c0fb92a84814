"""NumPy's .npy files, read without ever unpickling or trusting the header's size."""

import io
import math
import tokenize
import warnings

import numpy as np

from vkrun.base.errors import InputError
from vkrun.values.dtypes import NAMES, Array, dtype_named, name_of

MAGIC = b"\x93NUMPY"
_HEADER_ERRORS = ValueError, TypeError, LookupError, SyntaxError, OverflowError, tokenize.TokenError


def read_npy(data: bytes) -> Array:
    """Return the array in an .npy file, in C order and the native byte order."""
    stream = io.BytesIO(data)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    except _HEADER_ERRORS as error:
        raise InputError(f"not a valid .npy file: {str(error)[:100]!r}") from None
    if dtype.hasobject:
        raise InputError(
            "it holds pickled objects, which are never loaded: save an array of numbers"
        )
    if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names and not dtype.shape:
        dtype = dtype_named("bf16")  # NumPy has no name for it, and saves it as two raw bytes.
    elif dtype.kind == "b":
        pass  # The caller knows what type its zeros and ones should have.
    elif not (dtype.names and dtype.isnative and dtype.itemsize) and name_of(dtype) not in NAMES:
        raise InputError(f"it holds {dtype}, which is no element type of a kernel")
    count, available = math.prod(shape), len(data) - stream.tell()
    if min(shape, default=0) < 0 or count * dtype.itemsize != available:
        raise InputError(f"its header promises {shape} of {dtype}, but {available:,} bytes follow")
    try:
        array = np.frombuffer(data, dtype, count, stream.tell()).reshape(
            shape, order="F" if fortran else "C"
        )
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"its shape {shape} is not valid") from None
    return np.array(array, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")


def write_npy(array: Array) -> memoryview:
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getbuffer()
