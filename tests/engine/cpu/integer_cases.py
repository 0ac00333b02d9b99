"""Integer products at the edges of every way that the 8-bit tile can take."""

from functools import partial

import numpy as np

from tests.engine.cpu import cases

CASES = {}
case, made = partial(cases.case, cases=CASES), partial(cases.made, cases=CASES)


def around(net, centre, spread, shape, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.rint(centre + net.random(*shape) * spread), limits.min, limits.max).astype(dtype)


def activations(net, shapes, dtype):
    """From so quiet that every chunk sums in 16 bits to so loud that none can, at several zero points."""
    limits = np.iinfo(dtype)
    return [
        {"x": around(net, zero, spread, shape, dtype), "zero": np.array(zero, dtype)}
        for shape in shapes
        for zero in (limits.min, limits.min + 3, limits.min + 131, limits.max)
        for spread in (4, 25, 60, 1000)
    ]


def weights(net, shape, filters, dtype, spread, zero_points):
    middle = 128 * (dtype == "uint8")
    zero = {"none": (), "one": (np.array(middle + 5, dtype),), "each": (around(net, middle, 60, [filters], dtype),)}
    return around(net, middle, spread, shape, dtype), zero.get(zero_points, (np.array(middle, dtype),))


@case(
    ("uint8", "int8", 384, 70, 12, "middle"),
    ("uint8", "int8", 592, 16, 35, "none"),
    ("uint8", "int8", 84, 130, 1000, "each"),
    ("uint8", "uint8", 67, 5, 20, "middle"),
    ("int8", "uint8", 128, 33, 20, "none"),
    ("uint8", "uint8", 47, 21, 1000, "middle"),
    ("int8", "int8", 1, 1, 60, "one"),
)
def matmul(net, left, right, depth, columns, spread, zero_points):
    w, zero = weights(net, (depth, columns), columns, right, spread, zero_points)
    sums = net.MatMulInteger(net.input("x", ["n", depth], left), w, net.input("zero", [], left), *zero)
    return sums, activations(net, [(rows, depth) for rows in (1, 2, 3, 10, 65)], left)


@case((1,), (-1,), (127,), (-128,), (64,), (-64,), (65,), (9,))
def worst_case(net, weight):
    """Rows parallel to the weights make the bound on a sum tight, and every level of them is tried."""
    w = np.full((128, 16), weight, np.int8)
    sums = net.MatMulInteger(net.input("x", ["n", 128], np.uint8), w, net.input("zero", [], np.uint8))
    rows = np.arange(256, dtype=np.uint8).repeat(6)[:, None].repeat(128, 1)
    sparse = [rows * (np.arange(128) % period < 2) for period in (1, 16, 64)]
    filled = [(np.where(x, x, zero).astype(np.uint8), zero) for x in sparse for zero in (0, 1, 128, 250)]
    return sums, [{"x": x, "zero": np.array(zero, np.uint8)} for x, zero in filled]


@case(
    ("uint8", "int8", 3, 10, (7, 7), "middle", {"strides": (2, 2), "pads": (3, 3, 3, 3)}),
    ("uint8", "uint8", 5, 18, (3, 3), "middle", {"pads": (1, 0, 2, 1)}),
    ("uint8", "int8", 7, 4, (3, 3), "none", {}),
    ("uint8", "int8", 64, 40, (3, 3), "none", {"pads": (1, 1, 1, 1)}),
    ("int8", "int8", 48, 17, (1, 1), "each", {"strides": (2, 2)}),
    ("uint8", "uint8", 32, 12, (3, 2), "middle", {"group": 2, "dilations": (2, 1), "pads": (0, 1, 2, 0)}),
    ("uint8", "uint8", 8, 6, (2, 2), "each", {"group": 2, "auto_pad": "SAME_UPPER"}),
    ("uint8", "int8", 9, 6, (3, 3), "none", {"group": 3}),
    ("int8", "int8", 19, 19, (3, 3), "middle", {"group": 19, "pads": (1, 1, 1, 1)}),
    ("uint8", "uint8", 20, 5, (4,), "one", {"strides": (3,), "pads": (2, 2)}),
)
def convolution(net, left, right, channels, filters, kernel, zero_points, attrs):
    w, zero = weights(net, (filters, channels // attrs.get("group", 1), *kernel), filters, right, 20, zero_points)
    x = net.input("x", ["n", channels, *"hw"[: len(kernel)]], left)
    shapes = [(n, channels, *sizes[: len(kernel)]) for n, sizes in ((1, (5, 6)), (2, (13, 8)))]
    return net.ConvInteger(x, w, net.input("zero", [], left), *zero, **attrs), activations(net, shapes, left)


@case((258,), (700,))
def run_time_weights(net, depth):
    x, w = net.input("x", [2, "n", depth], np.uint8), net.input("w", [2, depth, 9], np.int8)
    feeds = activations(net, [(2, 5, depth)], np.uint8)
    sums = net.MatMulInteger(x, w, net.input("zero", [], np.uint8), np.int8(-128))
    return sums, [feed | {"w": around(net, 126, 1, (2, depth, 9), np.int8)} for feed in feeds]
