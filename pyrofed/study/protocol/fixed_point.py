"""Floating-point numbers as long integers, which masks can cover and which add up exactly.

An integer is a column of 32-bit digits, the lowest first. Digits are held as int64, so that many
can be added before a carry. The lowest counts overflows, and the others are the value in two's
complement.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

DIGIT = np.dtype("<u4")
DIGIT_BITS = 32
#: The lowest digit is two counts of this many bits: of +inf and of -inf. A NaN counts as both.
COUNT_BITS = 16
#: So many numbers can be added without a count running over.
MOST_TERMS = 2**COUNT_BITS - 1


@dataclass(frozen=True)
class Width:
    #: Before the binary point, with the sign, and after it.
    whole_bits: int
    fraction_bits: int

    @property
    def digits(self) -> int:
        return 1 + (self.whole_bits + self.fraction_bits) // DIGIT_BITS

    def _exponent(self, place: int) -> int:
        return (place - 1) * DIGIT_BITS - self.fraction_bits

    def integers(self, values: np.ndarray, terms: int) -> np.ndarray:
        """(digits, values). A value overflows if ``terms`` such values could not be added."""
        with np.errstate(over="ignore"):
            limit = np.ldexp(0.5 / terms, self.whole_bits - 1)
        above = ~(values < limit)
        below = ~(values > -limit)
        digits = np.empty((self.digits, len(values)), np.int64)
        digits[0] = above + (below.astype(np.int64) << COUNT_BITS)
        rest = np.where(above | below, 0.0, values)
        with np.errstate(under="ignore"):
            for place in range(self.digits - 1, 1, -1):
                digits[place] = digit = np.trunc(np.ldexp(rest, -self._exponent(place)))
                rest -= np.ldexp(digit, self._exponent(place))
        digits[1] = np.rint(np.ldexp(rest, self.fraction_bits))
        return digits

    def values(self, digits: np.ndarray) -> np.ndarray:
        """The inverse of `integers`, for a sum of them too."""
        digits = carried(digits)
        signs = np.where(digits[-1] >> (DIGIT_BITS - 1), -1, 1)
        magnitudes = carried(digits[1:] * signs)
        values = np.zeros(digits.shape[1])
        with np.errstate(over="ignore", under="ignore"):
            for place, digit in enumerate(magnitudes, 1):
                values += np.ldexp(digit.astype(float), self._exponent(place))
        values *= signs
        above = digits[0] & MOST_TERMS > 0
        below = digits[0] >> COUNT_BITS > 0
        return np.select([above & below, above, below], [np.nan, np.inf, -np.inf], values)


#: It holds every float64, and every sum of them, exactly.
EXACT = Width(1088, 1088)
#: The most values of a tensor that is sent so. Each takes 276 bytes.
MOST_EXACT = 1024
#: For a larger tensor: steps of 3e-39 up to 8e37, or of 1e-17 up to 1e21.
DOUBLE, SINGLE = Width(128, 128), Width(72, 56)


def width_for(size: int, dtype: str) -> Width:
    """It must not depend on the values, which a message's length would then give away."""
    if size <= MOST_EXACT:
        return EXACT
    return SINGLE if dtype == "float32" else DOUBLE


def carried(digits: np.ndarray) -> np.ndarray:
    """The same integers, with each digit in range. What the top digit would carry is dropped."""
    result = np.empty(digits.shape, DIGIT)
    carry = np.zeros(digits.shape[1], np.int64)
    for place, digit in enumerate(digits):
        carry += digit
        result[place] = carry
        carry >>= DIGIT_BITS
    return result
