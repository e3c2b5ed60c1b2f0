"""Array operations that differ between NumPy and other Array API devices."""

from types import ModuleType
from typing import cast

import numpy as np
from array_api_compat import array_namespace

from leastwise.numerics.double_double import Array, DoubleDouble


def is_on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray | np.generic)


def get_array_namespace(array: Array) -> ModuleType:
    return np if is_on_host(array) else array_namespace(array)


def to_host(array: Array) -> np.ndarray:
    return array if is_on_host(array) else np.from_dlpack(array, device="cpu", copy=True)


def copy_to_device(values: np.ndarray, array: Array) -> Array:
    """Return `values` on the device of `array`."""
    return get_array_namespace(array).asarray(values, device=array.device)


def matmul_to_host(a: Array, b: Array) -> np.ndarray:
    """Return a @ b.T on the host."""
    # NumPy's `@` keeps the GIL when the result is small, which would make narrow fits single-threaded.
    return np.dot(a, b.T) if is_on_host(a) else to_host(a @ b.T)


def take_rows[Values: Array | DoubleDouble](values: Values, index: np.ndarray | slice) -> Values:
    """Return the rows of `values` at `index`, on any device."""
    if isinstance(values, DoubleDouble) or is_on_host(values):
        return cast(Values, values[index])
    if isinstance(index, slice):
        return cast(Values, values[index, ...])
    return get_array_namespace(values).take(values, copy_to_device(index, values), axis=0)
