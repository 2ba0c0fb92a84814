"""How far a result is from what was expected."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from vkrun.base.errors import InputError
from vkrun.values.dtypes import Array, is_float, name_of, type_text
from vkrun.values.formatter import format_number
from vkrun.values.value import Value

Index = tuple[int, ...]
# The relative and absolute tolerance of each type.
DEFAULT_TOLERANCES = {
    "f16": (2e-3, 1e-4),
    "bf16": (1.6e-2, 1e-4),
    "f32": (1e-5, 1e-6),
    "f64": (1e-12, 1e-14),
}
_EXAMPLES = 5


class Tolerance(NamedTuple):
    """The error allowed in floats. Any field replaces all the defaults. Integers must be equal."""

    rtol: float | None = None
    atol: float | None = None
    ulp: int | None = None

    def validate(self) -> None:
        """Refuse an amount that is no number, is negative, or is too large."""
        for key, amount in self._asdict().items():
            is_number = isinstance(amount, (int, float, np.number)) and not isinstance(amount, bool)
            if amount is not None and not (
                is_number and 0 <= amount <= (1 << 63 if key == "ulp" else sys.float_info.max)
            ):
                raise InputError(
                    f"{key} must be a finite number that is not negative; got {amount!r}"
                )

    def for_type(self, name: str) -> tuple[float, float, int]:
        """Return the relative, absolute and ULP tolerance for an element type, such as "f32"."""
        self.validate()
        if name not in DEFAULT_TOLERANCES:
            return 0, 0, 0
        if self == (None, None, None):
            return *DEFAULT_TOLERANCES[name], 0
        return self.rtol or 0, self.atol or 0, int(self.ulp or 0)


class WorstError(NamedTuple):
    """The largest error of one kind, and where it is."""

    error: float
    at: Index


class Mismatch(NamedTuple):
    """The elements of one array that are outside the tolerance."""

    what: str
    differing: int
    total: int
    examples: list[tuple[Index, str, str]]  # Where, what was found, and what was expected.
    worst: dict[str, WorstError]  # By "absolute", "relative" and "ulp".
    allowed: str

    def report(self, found: str = "got", expected: str = "expected") -> str:
        """Return the text for a user, in which `found` and `expected` name the two sides."""
        lines = [
            f"{self.what}: {self.differing:,} of {self.total:,} elements differ ({self.allowed})"
        ]
        lines += [f"  {list(at)}: {found} {a}, {expected} {b}" for at, a, b in self.examples]
        if self.differing > len(self.examples):
            lines.append(f"  and {self.differing - len(self.examples):,} more")
        return "\n".join([*lines, f"  {self.worst_errors()}"])

    def worst_errors(self) -> str:
        names = {"absolute": "absolute error", "relative": "relative error", "ulp": "ULP error"}
        parts = (
            f"{names[kind]} {w.error:{',.0f' if kind == 'ulp' else '.6g'}} at {list(w.at)}"
            for kind, w in self.worst.items()
        )
        return f"worst {', '.join(parts)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "what": self.what,
            "differing": self.differing,
            "total": self.total,
            "examples": [{"index": at, "actual": a, "expected": b} for at, a, b in self.examples],
            "worst": {kind: {"error": w.error, "index": w.at} for kind, w in self.worst.items()},
        }


def compare_values(
    what: str, actual: Value, expected: Value, tolerance: Tolerance
) -> list[Mismatch]:
    """Compare two values of one type and shape. The padding of a block is not compared."""
    pairs = zip(actual.fields(), expected.fields(), strict=True)
    found = (compare(what + path, a, b, tolerance) for (path, a), (_, b) in pairs)
    return [mismatch for mismatch in found if mismatch]


def compare(what: str, actual: Array, expected: Array, tolerance: Tolerance) -> Mismatch | None:
    """Return the elements that are outside the tolerance, or None if there are none.

    NaN equals NaN, and an infinity equals only itself.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise InputError(
            f"{what} is {type_text(actual)}, but is compared with {type_text(expected)}"
        )
    rtol, atol, ulp = tolerance.for_type(name_of(actual.dtype))
    flat = actual.reshape(-1), expected.reshape(-1)
    with np.errstate(all="ignore"):
        positions = np.flatnonzero(
            (flat[0] != flat[1]) & ((flat[0] == flat[0]) | (flat[1] == flat[1]))
        )
        a, b = flat[0][positions], flat[1][positions]
        errors = _errors_between(a, b)
        close = errors["absolute"] <= atol + rtol * np.abs(b.astype(np.float64))
        close = (close | (errors.get("ulp", math.inf) <= ulp)) & np.isfinite(errors["absolute"])
    failing = np.flatnonzero(~close)
    if not failing.size:
        return None

    def index(which: Any) -> Index:
        return (
            tuple(map(int, np.unravel_index(positions[which], actual.shape))) if actual.ndim else ()
        )

    worst = {kind: failing[np.argmax(amounts[failing])] for kind, amounts in errors.items()}
    limits = [
        f"{key} {amount:g}"
        for key, amount in [("rtol", rtol), ("atol", atol), ("ulp", ulp)]
        if amount
    ]
    is_overruled = any(tolerance) and not is_float(actual.dtype)
    return Mismatch(
        what,
        failing.size,
        actual.size,
        [(index(i), format_number(a[i]), format_number(b[i])) for i in failing[:_EXAMPLES]],
        {kind: WorstError(float(errors[kind][i]), index(i)) for kind, i in worst.items()},
        ", ".join(limits) or ("exact, as integers always are" if is_overruled else "exact"),
    )


def _errors_between(actual: Array, expected: Array) -> dict[str, Array]:
    """Return each kind of error for flat arrays with no equal pair. An infinity's is infinite."""
    wide = actual.astype(np.float64), expected.astype(np.float64)
    if not is_float(actual.dtype):
        absolute = _distance(actual, expected)
        return {"absolute": absolute, "relative": absolute / np.abs(wide[1])}
    absolute = np.minimum(np.abs(wide[0] - wide[1]), np.finfo(np.float64).max)
    ulps = _distance(_ulp_positions(actual), _ulp_positions(expected))
    errors = {"absolute": absolute, "relative": absolute / np.abs(wide[1]), "ulp": ulps}
    finite = np.isfinite(wide[0]) & np.isfinite(wide[1])
    return {kind: np.where(finite, amounts, math.inf) for kind, amounts in errors.items()}


def _distance(a: Array, b: Array) -> Array:
    """Return |a - b| for integers. It subtracts as integers, since a float cannot hold 64 bits."""
    difference: Array = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    return difference.astype(np.float64)


def _ulp_positions(floats: Array) -> Array:
    """Return each float's signed distance from zero, counted in representable values."""
    bits = floats.view(f"i{floats.itemsize}")
    return np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)
