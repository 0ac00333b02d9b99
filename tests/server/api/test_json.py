"""JSON tensors. The library's path and the generated kernel must agree with Python, and so with each other."""

import ctypes
import json
import math
import mmap
import random
from decimal import Decimal, localcontext

import numpy as np
import pytest

from tests.server.api.models import assert_same, extremes
from trunkline_server.api.http.infer import read_request
from trunkline_server.api.http.large_json import NumberArray, parse_leaving_arrays
from trunkline_server.api.http.number_kernel import Outcome, read_numbers
from trunkline_server.errors import InvalidRequest, ServerError, TooLarge
from trunkline_server.request import DTYPES, InferRequest

PADDING = " " * 40_000  # sends an array down the path for large bodies


def body_of(datatype, data, count):
    return f'{{"inputs": [{{"name": "x", "data": {data}, "shape": [{count}], "datatype": "{datatype}"}}]}}'.encode()


def decode(body):
    request = InferRequest("m", "", {})
    read_request(request, body, len(body))
    return request.inputs["x"]


@pytest.fixture(params=["", PADDING], ids=["library", "kernel"])
def read(request):
    return lambda datatype, *texts: decode(body_of(datatype, f"[{request.param}{','.join(texts)}]", len(texts)))


def test_only_long_arrays_of_numbers_are_left_to_the_kernel():
    decoy = json.dumps('"data": ' + str([0] * 999))
    body = f'{{"id": {decoy}, "inputs": [{{"data": [1]}}, {{"data" : [[{PADDING}1]] }}, {{"data": [{decoy}]}}]}}'
    document = parse_leaving_arrays(body.encode(), len(body))
    assert [type(tensor["data"]) for tensor in document["inputs"]] == [list, NumberArray, list]
    assert document["id"] == document["inputs"][2]["data"][0] == json.loads(decoy)


@pytest.mark.parametrize("datatype", DTYPES)
def test_the_extremes_of_every_datatype(read, datatype):
    values = extremes(datatype).ravel()
    assert_same(read(datatype, *map(json.dumps, values.tolist())), values)


def test_other_spellings(read):
    assert read("INT32", "1.0", "-2e3", "0.5E1", "-0", "-0.0", "true").tolist() == [1, -2000, 5, 0, 0, 1]
    assert read("BOOL", "1", "0", "true", "false", "1.0").tolist() == [True, False, True, False, True]
    special = read("FP32", "NaN", "null", "Infinity", "-Infinity", "3", "1e-60", "0e999")
    np.testing.assert_array_equal(special, [np.nan, np.nan, np.inf, -np.inf, 3, 0, 0])
    np.testing.assert_array_equal(read("FP32", "[1]", '["NaN"]'), [1, np.nan])


@pytest.mark.parametrize(
    ("datatype", "text"),
    [
        *[("INT8", text) for text in ("128", "-129", "1.5", "1e3", "null", "NaN", "-Infinity", '"1"', "{}")],
        *[("INT64", text) for text in (str(2**63), str(-(2**63) - 1), "9007199254740993.0", "1e19", "1" + "0" * 30)],
        *[("UINT64", text) for text in ("-1", str(2**64))],
        *[("FP32", text) for text in ("3.5e38", "-1e39", "1" + "0" * 40, '"1.5"')],
        ("UINT8", "256"),
        ("BOOL", "2"),
        ("FP16", "65520"),
        ("BF16", "3.4e38"),
    ],
)
def test_a_value_that_does_not_fit_is_named(read, datatype, text):
    with pytest.raises(InvalidRequest, match=f"element 1 of input 'x' is .*, which {datatype} cannot hold"):
        read(datatype, "1", text, "0")


@pytest.mark.parametrize(("datatype", "text"), [("FP64", "1e999"), ("BYTES", "1"), ("BYTES", "NaN")])
def test_other_values_that_are_refused(read, datatype, text):
    with pytest.raises(InvalidRequest):
        read(datatype, text)


def test_a_flood_of_small_values_is_refused_unparsed():
    with pytest.raises(TooLarge):
        decode(b'{"inputs": [], "x": [' + b"[]," * (1 << 21) + b"0]}")


def hard_numbers(rng):
    """Decimals at and beside the midpoints between doubles, and of every length and size."""
    for double in np.frombuffer(rng.randbytes(8 * 4000)).tolist() + [2.0**power for power in range(-1074, 1023)]:
        if np.isfinite(following := math.nextafter(double, math.inf)):
            with localcontext(prec=1200):
                middle = (Decimal(double) + Decimal(following)) / 2
            yield from (repr(double), *(f"{middle:.{digits}e}" for digits in (15, 17, 18, 19, 20, 40)))
    for _ in range(20_000):
        whole, fraction = (str(rng.randrange(10 ** rng.randrange(1, 24))) for _ in range(2))
        yield rng.choice(["", "-"]) + f"{whole}.{'0' * rng.randrange(12)}{fraction}e{rng.randrange(-350, 280)}"
        yield str(2 ** rng.randrange(53, 64) + rng.randrange(4096))


def test_doubles_are_correctly_rounded(read):
    texts = list(hard_numbers(random.Random(0)))
    assert_same(read("FP64", *texts), np.array([float(text) for text in texts]))


def test_singles_round_as_the_nearest_double_would_even_beside_a_midpoint(read):
    rng = np.random.default_rng(0)
    below = (rng.standard_normal(2000) * 10.0 ** rng.integers(-4, 17, 2000)).astype(np.float32)
    middles = (below.astype(np.float64) + np.nextafter(below, np.inf)) / 2
    doubles = (middles.view(np.int64)[:, None] + np.arange(-12, 13)).view(np.float64).ravel().tolist()
    texts = [f"{Decimal(f'{double:.{digits}e}'):f}" for double in doubles for digits in (15, 18)]
    assert_same(read("FP32", *texts), np.array([float(text) for text in texts]).astype(np.float32))


def test_the_kernel_decides_ordinary_numbers_itself():
    values = np.random.default_rng(0).standard_normal(20_000)
    values[::2] = values[::2].astype(np.float32)
    out = np.empty_like(values)
    reading = read_numbers(np.frombuffer(json.dumps(values.tolist()).encode(), np.uint8), out, None)
    assert len(reading.undecided) == 0
    assert_same(out, values)


def test_fractions_of_every_length():
    rng = random.Random(4)
    texts = [
        f"{rng.choice(['', '-'])}{rng.randrange(10)}.{''.join(rng.choices('0999123456789', k=places))}{exponent}"
        for places in range(1, 28)
        for exponent in ["", "", "e-7", "E3"] * 25
    ]
    body = body_of("FP64", "DATA", len(texts)).replace(b"DATA", f"[{','.join(texts)}]".encode())
    assert decode(body).ravel().tolist() == list(map(float, texts))


@pytest.mark.parametrize("separator", [",", ", "])
def test_plain_decimals_of_every_length_on_either_side_of_the_point(separator):
    rng = random.Random(5)

    def digits(count):
        return "".join(rng.choices("00999123456789", k=count))

    def whole(count):
        return rng.choice(["", "-"]) + (digits(1) if count == 1 else str(rng.randrange(1, 10)) + digits(count - 1))

    def read(datatype, texts):
        return decode(body_of(datatype, f"[{PADDING}{separator.join(texts)}]", len(texts))).tolist()

    floats = [f"{whole(before)}.{digits(after)}" for before in range(1, 36) for after in range(1, 36) for _ in range(4)]
    floats += [f"0.{'0' * zeros}{digits(count)}" for zeros in range(24) for count in range(1, 24)]
    integers = [whole(count) for count in range(1, 19) for _ in range(50)]
    assert read("FP64", floats + integers) == list(map(float, floats + integers))
    assert read("INT64", integers) == list(map(int, integers))


def damage(rng, text, alphabet):
    text = bytearray(text)
    for _ in range(rng.randrange(3)):
        at = rng.randrange(1, len(text) + 1)
        text[at : at + rng.randrange(2)] = rng.choices(alphabet, k=rng.randrange(2))
    return bytes(text)


def count_leaves(value):
    return sum(map(count_leaves, value)) if isinstance(value, list) else 1


SAMPLES = [b"[[1, -2.5e+3], [0.125,true], []]", b"[null,\r\n NaN, -Infinity,0]", b"[12345678,1234567812345678.0]"]
SAMPLES += [b"[1.0,2.00000000,-3.0000000000000000,4.000000000000000001e1,5.0000000000000000000,0,0,0,0]"]
SAMPLES += [b"[" + b"10,-2.0,0, 300.00,4," * 6 + b"0]"]  # long enough to be read as vectors
ALPHABET = b'0123456789.,,[]]-+eE \n"}:/\0\xb0\xff'


@pytest.mark.parametrize("datatype", ["FP32", "INT64"])
def test_both_paths_take_and_refuse_the_same_damaged_arrays(datatype):
    def outcome(data, count):
        try:
            return (decode(body_of(datatype, "DATA", count).replace(b"DATA", data)) + 0).tobytes()
        except InvalidRequest:
            return None

    rng, accepted = random.Random(1), 0
    for _ in range(4000):
        data = damage(rng, rng.choice(SAMPLES), ALPHABET)
        try:
            count = count_leaves(json.loads(data))
        except ValueError:
            count = data.count(b",") + rng.randrange(2)
        expected = outcome(data, count)
        assert outcome(b"[" + PADDING.encode() + data[1:], count) == expected, data
        accepted += expected is not None
    assert 400 < accepted < 3600


def test_a_damaged_request_only_ever_gets_an_error_meant_for_callers():
    rng = random.Random(2)
    tensor = {"name": "x", "datatype": "INT8", "shape": [2], "data": [1, 2], "parameters": {}}
    outputs = [{"name": "y", "parameters": {"classification": 1, "binary_data": True}}]
    odd = [None, True, -1, 2**70, 1.5, "", "x", [], [[]], [None], {}, {"binary_data_size": 0}, [{}]]

    def mutate(node):
        if rng.random() < 0.07:
            return rng.choice(odd)
        if isinstance(node, dict):
            return {key: mutate(value) for key, value in node.items()}
        return [mutate(item) for item in node] if isinstance(node, list) else node

    refused = 0
    for _ in range(5000):
        tensor["datatype"] = rng.choice(list(DTYPES))
        body = json.dumps(mutate({"id": "a", "inputs": [tensor], "outputs": outputs, "parameters": {"timeout": 1}}))
        try:
            read_request(InferRequest("m", "", {}), body.encode(), len(body))
        except ServerError:
            refused += 1
    assert 500 < refused < 4500


def guarded_page():
    """A page of memory between two that may not be touched."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8).reshape(3, -1)
    for page in pages[::2]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0) == 0
    return pages[1]


@pytest.mark.parametrize("bounds", [None, (-5, 5)])
def test_the_kernel_stays_inside_its_text_and_its_output(bounds):
    rng, page, room = random.Random(3), guarded_page(), guarded_page().view(np.int64)
    outcomes = set()
    for _ in range(5000):
        data = damage(rng, rng.choice([*SAMPLES, b"[" * 40]), ALPHABET)[: rng.randrange(8, 130)]
        text = page[: len(data)] if rng.random() < 0.2 else page[-len(data) :]
        text[:] = np.frombuffer(data, np.uint8)
        reading = read_numbers(text, room[len(room) - rng.choice([0, 1, 3, 15, 40]) :], bounds)
        assert reading.position <= len(data)
        outcomes.add(reading.outcome)
    assert outcomes == set(Outcome)
