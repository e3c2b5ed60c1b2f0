"""Double-double arrays: about 32 digits, as the unevaluated sum of two float64 arrays.

The rounding error of a sum or a product of two floats is itself a float, and a few more operations find it exactly.
Carrying that error in a second array doubles the precision. See Dekker (1971), "A floating-point technique for
extending the available precision". `DoubleDouble` has the operators of an array, so code written for `Numbers` runs
in either precision, and only this package needs to know which it has.
"""

from types import EllipsisType

import numpy as np

type Array = np.ndarray  # float64; arrays of other Array API libraries are also accepted
type Numbers = Array | DoubleDouble
type Operand = Array | DoubleDouble | float
type _Axis = int | np.integer | slice | np.ndarray | list[int] | EllipsisType | None
type Index = _Axis | tuple[_Axis, ...]

_SPLITTER = 2.0**27 + 1


class DoubleDouble:
    __slots__ = ("high", "low")
    __array_ufunc__ = None  # makes `ndarray + DoubleDouble` dispatch to __radd__

    def __init__(self, high: Array, low: Array) -> None:
        self.high, self.low = high, low

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.high.shape)

    @property
    def T(self) -> DoubleDouble:
        return DoubleDouble(self.high.T, self.low.T)

    def copy(self) -> DoubleDouble:
        return DoubleDouble(self.high.copy(), self.low.copy())

    def __getitem__(self, index: Index) -> DoubleDouble:
        return DoubleDouble(self.high[index], self.low[index])

    def __setitem__(self, index: Index, value: Operand) -> None:
        self.high[index], self.low[index] = _get_high_low(value)

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    def __abs__(self) -> DoubleDouble:
        return self * np.sign(self.high)

    def __add__(self, other: Operand) -> DoubleDouble:
        high, low = _get_high_low(other)
        total = compute_two_sum(self.high, high)
        return _compute_fast_two_sum(total.high, total.low + (self.low + low))

    def __sub__(self, other: Operand) -> DoubleDouble:
        return self + -other

    def __rsub__(self, other: Operand) -> DoubleDouble:
        return -self + other

    def __mul__(self, other: Operand) -> DoubleDouble:
        high, low = _get_high_low(other)
        product = self.high * high
        a, b = _split_mantissa(self.high)
        c, d = _split_mantissa(high)
        error = ((a * c - product) + a * d + b * c) + b * d
        return _compute_fast_two_sum(product, error + (self.high * low + self.low * high))

    def __truediv__(self, other: Operand) -> DoubleDouble:
        quotient = self.high / to_float64(other)
        remainder = self - to_double_double(other) * quotient
        return _compute_fast_two_sum(quotient, remainder.high / to_float64(other))

    def __rtruediv__(self, other: Operand) -> DoubleDouble:
        return to_double_double(other) / self

    __radd__ = __add__
    __rmul__ = __mul__


def is_extended(values: Operand) -> bool:
    return isinstance(values, DoubleDouble)


def to_double_double(values: Operand) -> DoubleDouble:
    if isinstance(values, DoubleDouble):
        return values
    high = to_float64(values)
    return DoubleDouble(high, high * 0.0)


def to_float64(values: Operand) -> Array:
    if isinstance(values, DoubleDouble):
        return values.high
    return values  # type: ignore[return-value]  # a float acts as a 0-d array


def get_low_part(values: Numbers) -> Array | None:
    """Return the low part of a `DoubleDouble`, or None for a float64 array."""
    return values.low if isinstance(values, DoubleDouble) else None


def combine_high_low(high: Array, low: Array | None) -> Numbers:
    """Recombine the results of `to_float64` and `get_low_part`."""
    return high if low is None else DoubleDouble(high, low)


def to_precision(values: Operand, extended: bool) -> Numbers:
    return to_double_double(values) if extended else to_float64(values)


def allocate_zeros(shape: int | tuple[int, ...], extended: bool) -> Numbers:
    return DoubleDouble(np.zeros(shape), np.zeros(shape)) if extended else np.zeros(shape)


def set_entries(target: Numbers, index: Index, values: Operand) -> None:
    """Set `target[index]` to `values`, in the precision of `target`."""
    if isinstance(target, DoubleDouble):
        target[index] = values
    else:
        target[index] = to_float64(values)


def add_to_entries(target: Numbers, index: Index, values: Operand) -> None:
    """Add `values` to `target[index]`, in the precision of `target`."""
    if isinstance(target, DoubleDouble):
        target[index] += values
    else:
        target[index] += to_float64(values)


def set_read_only(values: Numbers) -> None:
    for array in (values.high, values.low) if isinstance(values, DoubleDouble) else (values,):
        array.setflags(write=False)


def compute_two_sum(a: Array, b: Array) -> DoubleDouble:
    """Return a + b with its rounding error (Knuth's two-sum)."""
    total = a + b
    b_virtual = total - a
    return DoubleDouble(total, (a - (total - b_virtual)) + (b - b_virtual))


def compute_cumsum(values: Numbers) -> Numbers:
    """Return the cumulative sums along the last axis. float64 `values` are overwritten."""
    if not isinstance(values, DoubleDouble):
        return np.cumsum(values, axis=-1, out=values)
    sums = np.cumsum(values.high, axis=-1)
    errors = values.low.copy()
    errors[..., 1:] += compute_two_sum(sums[..., :-1], values.high[..., 1:]).low
    return compute_two_sum(sums, np.cumsum(errors, axis=-1))


def compute_sqrt(values: Numbers) -> Numbers:
    """Return the square root of positive `values`."""
    root = to_float64(values) ** 0.5
    if not isinstance(values, DoubleDouble):
        return root
    return _compute_fast_two_sum(
        root, (values - to_double_double(root) * root).high / (2 * root)
    )  # one step of Newton's method


def scale_by_powers_of_two(values: Numbers, powers_of_two: Array) -> Numbers:
    """Multiply by powers of two, which never rounds."""
    if isinstance(values, DoubleDouble):
        return DoubleDouble(values.high * powers_of_two, values.low * powers_of_two)
    return values * powers_of_two


def compute_next_power_of_two(magnitudes: Array) -> Array:
    """Return the smallest power of two greater than each of `magnitudes`, and 1 for 0."""
    _, exponents = np.frexp(magnitudes)
    return np.ldexp(1.0, exponents)


def _get_high_low(values: Operand) -> tuple[Array, Array]:
    if isinstance(values, DoubleDouble):
        return values.high, values.low
    return to_float64(values), to_float64(0.0)


def _compute_fast_two_sum(large: Array, small: Array) -> DoubleDouble:
    high = large + small
    return DoubleDouble(high, small - (high - large))


def _split_mantissa(values: Array) -> tuple[Array, Array]:
    """Split into two halves of 26 bits, whose products are exact."""
    scaled = _SPLITTER * values
    high = scaled - (scaled - values)
    return high, values - high
