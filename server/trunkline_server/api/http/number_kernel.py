"""A generated function that reads a JSON array of numbers, however nested, without the GIL.

It writes doubles or 64-bit integers. It decides only what it can prove: a number that is out of range, subnormal, or
too near the middle between two doubles is left to the caller, with its place in the text.
"""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import numpy as np

from trunkline.providers.cpu import jit
from trunkline.providers.cpu.jit import BOOL, F64, I64, U8, Function, Pointer, Val
from trunkline.providers.cpu.jit.values import vector_of
from trunkline_server.api.tensors import MAX_RANK

I8, U64 = np.dtype(np.int8), np.dtype(np.uint64)
WORD = 8
"""The text is read this many bytes at a time, so it must be at least this long."""

_WINDOW = 32
_LEAST_POWER, _MOST_POWER = -342, 308
_EVERY_BYTE = 0x0101010101010101
_MOST_DIGITS = 19
_ROOM_FOR_A_DIGIT = (2**64 - 10) // 10
_OPENED, _AFTER_COMMA, _AFTER_VALUE = range(3)


class Outcome(IntEnum):
    DONE = 0
    MALFORMED = 1
    TOO_DEEP = 2


@dataclass(frozen=True)
class Reading:
    outcome: Outcome
    position: int
    """Where a failure was noticed."""
    count: int
    """Elements in the text, which may be more than there was room for."""
    undecided: np.ndarray
    """Indices of the elements that were left to the caller. Each holds its offset in the text, as an integer."""


def read_numbers(text: np.ndarray, out: np.ndarray, bounds: tuple[int, int] | None, singles: bool = False) -> Reading:
    """Fill `out`, of 8-byte elements, with integers within `bounds`, or with doubles if there are none.

    With `singles`, a double need not be the nearest, but it rounds to the same float32 as the nearest does.
    """
    assert text.dtype == U8 and len(text) >= WORD and out.itemsize == 8
    undecided, report = np.empty(len(out), I64), np.zeros(3, I64)
    low, high = bounds or (0, 0)
    addresses = (array.ctypes.data for array in (text, out, undecided, report, _powers_of_ten(), _SMALL_POWERS))
    outcome = _compiled(bounds is not None, singles)(*addresses, len(text), len(out), -low, high)
    position, count, undecided_count = report.tolist()
    return Reading(Outcome(outcome), position, count, undecided[:undecided_count])


_SMALL_POWERS = 10 ** np.arange(20, dtype=U64)


@cache
def _powers_of_ten() -> np.ndarray:
    """For each power, its leading 128 bits (rounded down) as two words, their binary exponent, and its double."""
    rows = []
    scale = 1400  # makes the least power an integer of over 128 bits
    for power in range(_LEAST_POWER, _MOST_POWER + 1):
        scaled = (10 ** max(power, 0) << scale) // 10 ** max(-power, 0)
        dropped = scaled.bit_length() - 128
        double = int(np.float64(f"1e{power}").view(U64))
        rows.append((*divmod(scaled >> dropped, 2**64), (dropped - scale) % 2**64, double))
    return np.array(rows, U64)


@cache
def _compiled(integers: bool, singles: bool) -> Callable[..., int]:
    function = Function(jit.current_target(), 10)
    _Reader(function, integers, singles).read_array()
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * 10)(jit.load(function))


class _Reader:
    """Writes the function. Its methods emit code; its variables are the function's."""

    def __init__(self, f: Function, integers: bool, singles: bool) -> None:
        self.f, self.integers, self.singles = f, integers, singles
        *addresses, self.length, self.capacity, most_negative, most_positive = f.parameters
        self.text, self.out, self.undecided, self.report, self.powers, self.small_powers = (
            f.at(address, dtype) for address, dtype in zip(addresses, (U8, U64, I64, I64, U64, U64))
        )
        self.most_negative, self.most_positive = most_negative.to(U64), most_positive.to(U64)
        self.position, self.count, self.undecided_count = (f.variable(0) for _ in range(3))
        # The number being read is digits * 10**power, plus a little if digits had to be dropped.
        self.digits, self.power, self.dropped = f.variable(0, U64), f.variable(0), f.variable(0)
        self.result, self.decided = f.variable(0, U64), f.variable(True, BOOL)

    def word(self) -> Val:
        """The next eight bytes, with zeros past the end of the text."""
        position, last, word = self.position.value, self.length - WORD, self.f.variable(0, U64)
        with self.f.when(position <= last):
            word.value = (self.text + position).as_type(U64).load()
        with self.f.when((position > last) & (position < self.length)):
            word.value = (self.text + last).as_type(U64).load() >> ((position - last) * 8).to(U64)
        return word.value

    def next_is(self, characters: str) -> Val:
        byte = self.word().to(U8)
        first, *others = (byte.equals(ord(character)) for character in characters)
        for other in others:
            first |= other
        return first

    def skip(self, characters: str) -> Val:
        found = self.next_is(characters)
        self.position.value += found.to(I64)
        return found

    def finish(self, outcome: Outcome) -> None:
        for index, variable in enumerate((self.position, self.count, self.undecided_count)):
            self.report[index] = variable.value
        self.f.leave(outcome)

    def fail_if(self, condition: Val, outcome: Outcome = Outcome.MALFORMED) -> None:
        with self.f.when(condition):
            self.finish(outcome)

    def read_array(self) -> None:
        f = self.f
        depth, state = f.variable(1), f.variable(_OPENED)
        self.fail_if(~self.skip("["))
        with f.while_(lambda: depth.value > 0):
            with f.while_(lambda: self.next_is(" \n\r\t")):
                self.position.value += 1
            opens, closes, separates = map(self.next_is, "[],")
            is_value, after_value = ~(opens | closes | separates), state.value.equals(_AFTER_VALUE)
            self.fail_if(after_value.select(opens | is_value, separates | closes & state.value.equals(_AFTER_COMMA)))
            with f.when(is_value):
                state.value = self.read_run()
            with f.when(~is_value):
                depth.value += opens.to(I64) - closes.to(I64)
                self.fail_if(depth.value > MAX_RANK, Outcome.TOO_DEEP)
                state.value = opens.select(_OPENED, closes.select(_AFTER_VALUE, _AFTER_COMMA))
                self.position.value += 1
        self.fail_if(self.position.value < self.length)
        self.finish(Outcome.DONE)

    def read_run(self) -> Val:
        """Read elements for as long as only "," or ", " parts them, and give the state that follows."""
        state, going = self.f.variable(_AFTER_VALUE), self.f.variable(True, BOOL)
        with self.f.while_(lambda: going.value):
            self.read_plain_numbers()
            self.read_element()
            word = self.word()
            comma, spaced = word.to(U8).equals(ord(",")), (word & 0xFFFF).equals(int.from_bytes(b", ", "little"))
            self.position.value += comma.to(I64) + spaced.to(I64)
            state.value = comma.select(_AFTER_COMMA, _AFTER_VALUE)
            going.value = comma & _starts_a_number(self.word().to(U8))
        return state.value

    def read_plain_numbers(self) -> None:
        """The usual text, read as vectors and with no branch on a number's length, which a processor cannot predict.

        This takes decimals such as -12.5 that have another number next, and leaves all else to `read_element`.
        """
        f, going = self.f, self.f.variable(True, BOOL)

        def has_room() -> Val:
            within = (self.position.value > _WINDOW) & (self.position.value + _WINDOW + 2 < self.length)
            return going.value & within & (self.count.value < self.capacity)

        with f.while_(has_room), ExitStack() as conditions:

            def require(condition: Val) -> None:
                conditions.enter_context(f.when(condition))

            going.value, text = False, self.text + self.position.value
            window, negative = text.load(_WINDOW), text[0].equals(ord("-"))
            size = self.count_zeros("cttz", window.equals(ord(",")).bitmask() | 1 << _WINDOW)
            sign, end = negative.to(I64), f.const(1) << size
            others = (window - ord("0") > 9).bitmask() & end - 1 ^ sign
            require((others & others - 1).equals(0) & (size <= 3 * WORD))
            has_point, point = others.differs(0), self.count_zeros("cttz", others | end)
            whole, places = point - sign, size - point - has_point.to(I64)
            require(~has_point | text[point].equals(ord(".")) & (places > 0))
            require(whole.equals(1) | (whole > 1) & text[sign].differs(ord("0")))
            following = size + 1 + text[size + 1].equals(ord(" ")).to(I64)
            require(_starts_a_number(text[following]))
            require(self.read_digits_before(text + size, whole, places))
            if self.singles:
                self.estimate_double(negative)
            else:
                self.convert(negative, ~has_point)
            require(self.decided.value)
            self.out[self.count.value] = self.result.value
            self.count.value += 1
            self.position.value += following
            going.value = True

    def read_digits_before(self, end: Pointer, whole: Val, places: Val) -> Val:
        """Read up to 24 digits, so many on each side of a point if there is one, and give whether they fit a word."""
        distance = vector_of([self.f.const(lane, I8) for lane in reversed(range(_WINDOW))])
        fraction, before_point = ((end + back).load(_WINDOW) for back in (-_WINDOW, -_WINDOW - (places > 0).to(I64)))
        joined = (distance < places.to(I8)).select(fraction, before_point) - ord("0")
        groups = _eight_digits((distance < (whole + places).to(I8)).select(joined, 0).bits_as(U64))
        self.digits.value = (groups.lane(1) * 10**WORD + groups.lane(2)) * 10**WORD + groups.lane(3)
        self.power.value, self.dropped.value = -places, 0
        return groups.lane(1) < 10 ** (_MOST_DIGITS - 2 * WORD)

    def read_element(self) -> None:
        f, start = self.f, self.position.value
        negative = self.skip("-")
        is_number = self.word().to(U8) - ord("0") < 10
        with f.when(is_number):
            self.read_number(negative)
        with f.when(~is_number):
            self.position.value = start
            self.read_literal()
        index = self.count.value
        self.count.value += 1
        with f.when(index < self.capacity):
            self.out[index] = self.decided.value.select(self.result.value, start.to(U64))
            with f.when(~self.decided.value):
                self.undecided[self.undecided_count.value] = index
                self.undecided_count.value += 1

    def read_literal(self) -> None:
        start, negative = self.position.value, self.skip("-")
        word, found = self.word(), self.f.variable(False, BOOL)
        for text, value in {"true": 1.0, "false": 0.0, "null": np.nan, "NaN": np.nan, "Infinity": np.inf}.items():
            matches = (word & (1 << 8 * len(text)) - 1).equals(int.from_bytes(text.encode(), "little"))
            with self.f.when(matches if text == "Infinity" else matches & ~negative):
                found.value = True
                self.position.value = start + negative.to(I64) + len(text)
                self.decided.value = bool(np.isfinite(value)) or not self.integers
                bits = int(value == 1) if self.integers else int(np.float64(value).view(U64))
                self.result.value = negative.to(U64) << 63 | bits
        self.fail_if(~found.value)

    def read_number(self, negative: Val) -> None:
        f = self.f
        self.digits.value = self.dropped.value = 0
        starts_with_zero = self.next_is("0")
        self.fail_if(starts_with_zero & (self.read_digits() > 1))
        self.power.value, end_of_integer = self.dropped.value, self.position.value
        with f.when(self.next_is(".")):
            self.position.value += 1
            places = self.read_digits()
            self.power.value = self.dropped.value - places
        with f.when(self.next_is("eE")):
            self.position.value += 1
            self.read_exponent()
        self.convert(negative, self.position.value.equals(end_of_integer))

    def convert(self, negative: Val, is_integer: Val) -> None:
        if self.integers:
            self.make_integer(negative, is_integer)
        else:
            self.make_double()
            self.result.value |= negative.to(U64) << 63

    def read_digits(self) -> Val:
        """Append a run of digits, eight at a time while they fit, and give its length."""
        f, start = self.f, self.position.value
        last_run = f.variable(WORD)
        with f.while_(lambda: last_run.value.equals(WORD)):
            values = self.word() ^ ord("0") * _EVERY_BYTE
            # Adding 0x76 sets a byte's top bit from 10 up. A carry spoils only bytes after the first such one.
            run = self.count_zeros("cttz", (values + 0x76 * _EVERY_BYTE | values) & 0x80 * _EVERY_BYTE) >> 3
            fits = self.digits.value < self.small_powers[_MOST_DIGITS - run]
            with f.when(fits):
                half_shift = ((WORD - run) * 4).to(U64)  # a shift by all 64 bits is undefined
                appended = _eight_digits(values << half_shift << half_shift)
                self.digits.value = self.digits.value * self.small_powers[run] + appended
            with f.when(~fits), f.loop(0, run) as index:
                room = self.digits.value <= _ROOM_FOR_A_DIGIT
                digit = values >> (index * 8).to(U64) & 0xFF
                self.digits.value = room.select(self.digits.value * 10 + digit, self.digits.value)
                self.dropped.value += (~room).to(I64)
            # Stepping by a constant lets the processor load the next word before it knows `run`.
            self.position.value += WORD
            last_run.value = run
        self.position.value += last_run.value - WORD
        self.fail_if(self.position.value.equals(start))
        return self.position.value - start

    def read_exponent(self) -> None:
        negative = self.next_is("-")
        self.skip("+-")
        start, exponent = self.position.value, self.f.variable(0)
        with self.f.while_(lambda: self.word().to(U8) - ord("0") < 10):
            exponent.value = (exponent.value * 10 + (self.word() & 0x0F).to(I64)).at_most(10**15)
            self.position.value += 1
        self.fail_if(self.position.value.equals(start))
        self.power.value += negative.select(-exponent.value, exponent.value)

    def make_integer(self, negative: Val, plain: Val) -> None:
        self.result.value, self.decided.value = self.digits.value, self.dropped.value.equals(0)
        with self.f.when(~plain):  # such as 1.0 or 1e3
            self.make_double()
            double = self.result.value.bits_as(F64)
            self.decided.value &= (double < 2**53) & double.apply("floor").equals(double)
            self.result.value = double.to(I64).to(U64)
        magnitude = self.result.value
        self.decided.value &= magnitude <= negative.select(self.most_negative, self.most_positive)
        self.result.value = negative.select(-magnitude, magnitude)

    def row_of(self, power: Val) -> Pointer:
        return self.powers + (power - _LEAST_POWER) * 4

    def estimate_double(self, negative: Val) -> None:
        """For a number in the normal range of float32. Three roundings leave it within a few units of the nearest."""
        bits = (self.digits.value.to(F64) * self.row_of(self.power.value).as_type(F64)[3]).bits_as(U64)
        self.result.value = bits | negative.to(U64) << 63
        middle, margin = 1 << 28, 8  # of the 29 bits that a float32 lacks
        self.decided.value = (bits - (middle - margin)) & 2 * middle - 1 > 2 * margin

    def make_double(self) -> None:
        """The nearest double, by Eisel and Lemire's product with a 128-bit power of ten."""
        digits, power = self.digits.value, self.power.value
        tabled = power.at_least(_LEAST_POWER).at_most(_MOST_POWER)
        row = self.row_of(tabled)
        zeros = self.count_zeros("ctlz", digits | 1)
        normalised = digits << zeros.to(U64)
        high, low = self.multiply(normalised, row[0])
        carried, _ = self.multiply(normalised, row[1])
        low += carried
        high += (low < carried).to(U64)

        # `high:low` is short of the truth by less than 2, or by less than 9 in `high` if digits were dropped.
        shift = (high >> 63) + 10
        half = self.f.const(1, U64) << shift - 1
        rest = high & half * 2 - 1
        near_half = rest.equals(half) & low.equals(0) | rest.equals(half - 1) & (low >= 2**64 - 2)
        near_half |= (self.dropped.value > 0) & (half - rest <= 9)
        exponent = row[2].to(I64) - zeros + shift.to(I64) + (128 + 52 + 1023)
        # The mantissa's leading 1 adds to the exponent, and so does a carry from rounding.
        bits = ((exponent - 1).to(U64) << 52) + (high >> shift) + (rest >= half).to(U64)
        is_normal = tabled.equals(power) & (exponent >= 1) & (exponent <= 2045)
        self.decided.value = digits.equals(0) | is_normal & ~near_half
        self.result.value = digits.equals(0).select(digits, bits)

    def count_zeros(self, instruction: str, value: Val) -> Val:
        return Val(self.f, I64, 1, self.f.intrinsic(f"llvm.{instruction}.i64", "i64", str(value), "i1 false"))

    def multiply(self, a: Val, b: Val) -> tuple[Val, Val]:
        """The high and low words of the whole product."""
        assign = self.f.assign
        product = assign(f"mul i128 {assign(f'zext {a} to i128')}, {assign(f'zext {b} to i128')}")
        high = assign(f"lshr i128 {product}, 64")
        return Val(self.f, U64, 1, assign(f"trunc i128 {high} to i64")), a * b


def _starts_a_number(byte: Val) -> Val:
    return byte - ord("-") <= ord("9") - ord("-")


def _eight_digits(values: Val) -> Val:
    """The number whose digits are these bytes, the first in the lowest: joins pairs, then fours, then eights."""
    values = values * 10 + (values >> 8) & 0x00FF00FF00FF00FF
    values = values * 100 + (values >> 16) & 0x0000FFFF0000FFFF
    return values * 10_000 + (values >> 32) & 0xFFFFFFFF
