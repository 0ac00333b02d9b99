"""Transcendental functions of float32 vectors, each within about 4e-7 of the true value, relatively.

Listed coefficients are weighted least-squares fits, iterated toward the smallest worst relative error.
"""

import math
from collections.abc import Sequence

from trunkline.providers.cpu.jit import F32, F64, I32, I64, Val
from trunkline.providers.cpu.jit.library import from_library, with_exceptions

_EXP = (1.0, 1.0, 0.499999885, 0.166665177, 0.0416695474, 0.00836900906, 0.00137510915)
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151291, 0.00132647269)
_ERF = (
    0.141047398,
    0.0895244124,
    0.0245421991,
    0.00337401478,
    0.0013281493,
    0.000262861388,
    3.16555014e-05,
    -3.26902023e-06,
    4.66964296e-06,
)
_TANH_ABOVE = (0.999999979, 0.13381027, 0.00349558968, 2.06091063e-05, 1.33546915e-08)
_TANH_BELOW = (1.0, 0.467143426, 0.0258769882, 0.000328563729, 7.77657126e-07)
_LN2_HEAD = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_TAIL = -2.1219444005469057e-4
_PI_HEAD, _PI_TAIL = 3.1415926534682512, 1.2154201013012384e-10  # likewise, in float64
_LARGEST_ANGLE = 2.0**20
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000


def exp(x: Val) -> Val:
    fraction, power = _exp_parts(x.at_least(-104.0).at_most(89.0))
    half = power >> 1  # in two factors, to reach infinity and the denormals
    return fraction * _two_to(half) * _two_to(power - half)


def exp_of_nonpositive(x: Val, least: float = -80.0) -> Val:
    """For weights beside a 1: quicker, and within 2e-7 absolutely. Denormals, which would slow later work, become 0."""
    shifted = x.fma(1 / math.log(2), _ROUNDER + 127)
    fraction = _polynomial(x.fma(1 / math.log(2), (_ROUNDER + 127) - shifted), _EXP2)
    return (x < least).select(0.0, fraction * (shifted.bits_as(I32) << 23).bits_as(F32))


def expm1(x: Val) -> Val:
    return (abs(x) < 0.7).select(x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 10)]), exp(x) - 1.0)


def sigmoid(x: Val) -> Val:
    fraction, power = _exp_parts((-x).at_least(-80.0))
    return (x < -87.0).select(0.0, 1.0 / fraction.fma(_two_to(power), 1.0))


def erf(x: Val) -> Val:
    """1 - (1 + p)^-8, with the 1 left out of each squaring: precise near 0, and near 1, where GELU cancels."""
    size = abs(x).at_most(4.2)
    excess = size * _polynomial(size, _ERF)
    for _ in range(3):
        excess = excess * (excess + 2.0)
    return (excess / (excess + 1.0)).apply("copysign", x)


def tanh(x: Val) -> Val:
    """Exactly 1 from 9 on, so that GELU of a large negative number is 0."""
    square = x * x
    ratio = x * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW)
    return (square > 81.0).select(x, ratio).at_least(-1.0).at_most(1.0)


def log(x: Val) -> Val:
    """x = m * 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    denormal = x < 2.0**-126
    m, power = _near_one(denormal.select(x * 2.0**23, x))
    e = power.to(F32) - denormal.to(F32) * 23.0
    ratio = (m - 1.0) / (m + 1.0)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(e.fma(_LN2_HEAD, e.fma(_LN2_TAIL, series)), special)


def log1p(x: Val) -> Val:
    """The factor makes up for what was rounded away in 1 + x."""
    whole = x + 1.0
    return (whole.equals(1.0) | x.equals(math.inf)).select(x, log(whole) * (x / (whole - 1.0)))


def power(base: Val, exponent: Val) -> Val:
    """exp(exponent * log(base)), with the product in float64, since its error becomes the result's."""
    m, scale = _near_one(base)
    m = m.to(F64)
    ratio = (m - 1.0) / (m + 1.0)
    series = _polynomial(ratio * ratio, [2 / odd / math.log(2) for odd in (1, 3, 5, 7, 9, 11)])
    doublings = exponent.to(F64) * ratio.fma(series, scale.to(F64))
    shifted = doublings.to(F32) + _ROUNDER
    whole = shifted - _ROUNDER
    fraction = _polynomial(((doublings - whole.to(F64)) * math.log(2)).to(F32), _EXP)
    usual = (base >= 2.0**-126) & (base < math.inf) & (abs(whole) < 126.0)
    zero = base.bits_as(I32).equals(0) & (exponent > 0.0)
    result = zero.select(0.0, fraction * _two_to(shifted.bits_as(I32) - _ROUNDER_BITS))
    return with_exceptions(result, ~(usual | zero), lambda: from_library("pow", base, exponent))


def sin(x: Val) -> Val:
    return with_exceptions(_sine(x, 0.0), abs(x) > _LARGEST_ANGLE, lambda: from_library("sin", x))


def cos(x: Val) -> Val:
    return with_exceptions(_sine(x, 0.5), abs(x) > _LARGEST_ANGLE, lambda: from_library("cos", x))


def _sine(x: Val, ahead: float) -> Val:
    """sin(x + ahead * pi). Whole half turns are taken off in float64, which keeps the digits near every zero."""
    shifted = x.fma(1 / math.pi, ahead) + _ROUNDER
    turns = (shifted - _ROUNDER - ahead).to(F64)
    rest = turns.fma(-_PI_TAIL, turns.fma(-_PI_HEAD, x.to(F64))).to(F32)
    sine = rest * _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return (sine.at_least(-1.0).at_most(1.0).bits_as(I32) ^ shifted.bits_as(I32) << 31).bits_as(F32)


def atan(x: Val) -> Val:
    """From the nearest of 0, 45 and 90 degrees."""
    size = abs(x)
    steep, middling = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    rest = steep.select(x.like(-1.0), middling.select(size - 1.0, size)) / steep.select(
        size, middling.select(size + 1.0, 1.0)
    )
    series = _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(8)])
    return rest.fma(series, (steep.to(F32) + middling.to(F32)) * (math.pi / 4)).apply("copysign", x)


def wide_tanh(x: Val) -> Val:
    doubled = abs(x).at_most(20.0) * 2.0
    series = doubled * _polynomial(doubled, [1 / math.factorial(n) for n in range(1, 17)])
    excess = (doubled < 0.7).select(series, wide_exp(doubled) - 1.0)
    return (excess / (excess + 2.0)).apply("copysign", x)


def wide_exp(x: Val) -> Val:
    """For float64, within about 2e-16."""
    x, rounder = x.at_least(-746.0).at_most(710.0), 1.5 * 2**52
    shifted = x.fma(1 / math.log(2), rounder)
    whole = shifted - rounder
    rest = whole.fma(-_LN2_TAIL, whole.fma(-_LN2_HEAD, x))
    doublings = shifted.bits_as(I64) - (0x4338 << 48) + 2 * 1023
    first, second = ((part << 52).bits_as(F64) for part in (doublings >> 1, doublings - (doublings >> 1)))
    return _polynomial(rest, [1 / math.factorial(n) for n in range(14)]) * first * second


def _near_one(x: Val) -> tuple[Val, Val]:
    """A positive normal number as m * 2^e, with m within a factor of sqrt(2) of 1."""
    bits = x.bits_as(I32)
    power = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    return (bits - (power << 23)).bits_as(F32), power


def _exp_parts(x: Val) -> tuple[Val, Val]:
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.fma(-_LN2_TAIL, whole.fma(-_LN2_HEAD, x))
    return _polynomial(rest, _EXP), shifted.bits_as(I32) - _ROUNDER_BITS


def _two_to(power: Val) -> Val:
    return ((power + 127) << 23).bits_as(F32)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total
