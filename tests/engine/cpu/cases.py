"""Small models that between them reach every branch of the float kernels, each with feeds of awkward sizes."""

import numpy as np

from tests.engine.graphs import Net

CASES = {}


def case(*variants, cases=CASES):
    def register(build):
        for variant in variants or [()]:
            cases["-".join([build.__name__, *map(str, variant)]).replace(" ", "")] = (build, variant)
        return build

    return register


def made(name, cases=CASES):
    build, variant = cases[name]
    net = Net()
    output, feeds = build(net, *variant)
    return net.model(output), feeds


@case((1, 1), (5, 3), (33, 70), (130, 16), (70, 22))
def linear_gelu(net, depth, columns):
    x = net.Add(net.MatMul(net.input("x", ["n", depth]), net.random(depth, columns, scale=0.2)), net.random(columns))
    return net.Mul(x, net.Add(net.Erf(net.Div(x, 1.4142)), 1.0)), [{"x": net.random(n, depth)} for n in (1, 5, 13, 700)]


@case((3, 5), (64, 37), (9, 24))
def shallow_layer(net, depth, columns):
    y = net.Add(net.MatMul(net.input("x", ["n", depth]), net.random(depth, columns)), net.input("r", ["n", columns]))
    return net.Relu(y), [{"x": net.random(n, depth), "r": net.random(n, columns)} for n in (1, 8, 1000)]


@case(("bmk", "bkn"), ("b1mk", "ckn"), ("k", "bkn"), ("bmk", "k"), ("mk", "bkn"))
def product_of_inputs(net, left, right):
    declared = [[1 if axis == "1" else axis for axis in axes] for axes in (left, right)]
    sizes = [dict(zip("bcmkn1", values)) for values in ((2, 3, 7, 9, 21, 1), (1, 1, 1, 1, 1, 1), (3, 2, 50, 4, 67, 1))]
    feeds = [{"a": net.random(*map(s.get, left)), "b": net.random(*map(s.get, right))} for s in sizes]
    return net.MatMul(net.input("a", declared[0]), net.input("b", declared[1])), feeds


@case(((1, 9), (9, "n")), (("n", 45), (45, 1)), ((2, 1, 33), (2, 33, "n")), (("n", 2, 40), (40,)), ((7,), ("n", 7, 5)))
def matrix_by_vector(net, left, right):
    def feed(n):
        return {name: net.random(*(n if size == "n" else size for size in shape)) for name, shape in shapes.items()}

    shapes = {"a": left, "b": right}
    y = net.MatMul(*(net.input(name, shape) for name, shape in shapes.items()))
    return net.Mul(net.Sigmoid(y), net.Add(y, net.input("c", []))), [
        feed(n) | {"c": net.random(1).reshape(())} for n in (1, 37)
    ]


@case((19,), ("k",))
def product_with_transposed_input(net, depth):
    y = net.MatMul(net.input("a", ["m", depth]), net.Transpose(net.input("b", ["n", depth])))
    return y, [{"a": net.random(m, 19), "b": net.random(n, 19)} for m, n in ((1, 1), (3, 41))]


@case()
def transposed_product_with_strided_epilogue(net):
    product = net.MatMul(net.Transpose(net.input("x", [9, "n"])), net.random(9, 20))
    feeds = [{"x": net.random(9, n), "y": net.random(20, n)} for n in (2, 29)]
    return net.Greater(product, net.Transpose(net.input("y", [20, "n"]))), feeds


@case()
def staggered_rows_padded_twice(net):
    """The margins are just those that the product leaves after its rows."""
    y = net.MatMul(net.input("x", [3, 5, 8]), net.random(8, 256))
    return net.Sub(*(net.Pad(y, [0, 0, 0, 0, 0, 16], fill) for fill in (1.0, 2.0))), [{"x": net.random(3, 5, 8)}]


@case()
def double_product(net):
    product = net.MatMul(net.input("x", ["n", 7], np.float64), net.random(7, 11).astype(np.float64))
    return product, [{"x": net.random(15, 7).astype(np.float64)}]


@case(
    (3, 10, (3, 3), {"strides": (2, 2), "pads": (1, 1, 1, 1)}),
    (8, 12, (3, 2), {"group": 2, "dilations": (2, 1), "pads": (0, 1, 2, 0)}),
    (37, 37, (3, 3), {"group": 37, "pads": (1, 1, 1, 1)}),
    (6, 6, (5, 5), {"group": 6, "strides": (2, 2), "auto_pad": "SAME_UPPER"}),
    (9, 9, (2, 3), {"group": 9, "dilations": (3, 2), "strides": (1, 3), "pads": (0, 4, 5, 0)}),
    (5, 15, (3, 3), {"group": 5, "pads": (1, 1, 1, 1)}),
    (2, 40, (5,), {"group": 2, "strides": (4,)}),
    (11, 11, (15,), {"group": 11, "pads": (14, 0)}),
    (3, 3, (2, 2, 3), {"group": 3, "pads": (1, 0, 1, 0, 0, 1)}),
    (19, 21, (3, 3), {"pads": (1, 1, 1, 1)}),
    (16, 16, (3, 3), {}),
    (192, 180, (3, 3), {"pads": (1, 0, 2, 1)}),
    (5, 40, (1, 1), {}),
    (4, 5, (4,), {"strides": (3,), "pads": (2, 2)}),
    (2, 3, (2, 3, 2), {"pads": (1, 1, 1, 1, 1, 1)}),
)
def convolution(net, channels, filters, kernel, attrs):
    per_group = channels // attrs.get("group", 1)
    weights = net.random(filters, per_group, *kernel, scale=(per_group * np.prod(kernel)) ** -0.5)
    x = net.input("x", ["n", channels, *"hwd"[: len(kernel)]])
    feeds = [{"x": net.random(n, channels, *sizes[: len(kernel)])} for n, sizes in ((1, (5, 6, 5)), (2, (17, 12, 6)))]
    return net.Relu(net.Conv(x, weights, net.random(filters), **attrs)), feeds


@case((2, "f4"), (13, "f4"), (21, "f8"))
def depthwise_of_inputs(net, width, dtype):
    """Of a fixed width, which decides the length of a strip."""
    shapes = {"x": (2, 12, 3, width), "w": (12, 1, 3, 3), "r": (2, 12, 3, width)}
    x, w, r = (net.input(name, shape, dtype) for name, shape in shapes.items())
    feed = {name: net.random(*shape).astype(dtype) for name, shape in shapes.items()}
    return net.Add(net.Conv(x, w, group=12, pads=(1, 1, 1, 1)), r), [feed]


@case(
    ("MaxPool", {"pads": (1, 1, 1, 1), "strides": (2, 2)}),
    ("MaxPool", {"strides": (2, 2), "ceil_mode": 1}),
    ("AveragePool", {"pads": (1, 0, 1, 2)}),
    ("AveragePool", {"pads": (1, 1, 1, 1), "count_include_pad": 1}),
    ("AveragePool", {"strides": (2, 3), "ceil_mode": 1}),
)
def pool(net, op, attrs):
    pooled = getattr(net, op)(net.input("x", ["n", "c", "h", "w"]), kernel_shape=(3, 3), **attrs)
    return pooled, [{"x": net.random(*shape)} for shape in ((1, 1, 4, 5), (2, 35, 10, 11))]


@case()
def windows_in_a_row(net):
    """Each writes into the margins that the next one needs."""
    x = net.Conv(net.input("x", ["n", 3, "h", "w"]), net.random(9, 3, 1, 1))
    x = net.Conv(net.Relu(x), net.random(9, 1, 3, 3), group=9, pads=(1, 2, 1, 0))
    x = net.AveragePool(net.MaxPool(x, kernel_shape=(2, 2), pads=(1, 1, 0, 0)), kernel_shape=(3, 3), pads=(1, 1, 1, 1))
    return x, [{"x": net.random(n, 3, 6, 7)} for n in (1, 3)]


@case(("ReduceSum", (2,)), ("ReduceMax", (1,)), ("ReduceMean", (0, 2)), ("ReduceMin", (0, 1, 2)))
def reduction(net, op, axes):
    reduced = getattr(net, op)(net.input("x", ["a", "b", "c"]), list(axes), keepdims=0)
    return reduced, [{"x": net.random(*shape)} for shape in ((1, 1, 1), (3, 5, 7), (2, 3, 141), (150, 9, 20))]


@case((2,), (13,), (100,), ("c",))
def norm_then_softmax(net, width):
    size = 77 if width == "c" else width
    x = net.input("x", ["n", width])
    normal = net.LayerNormalization(x, 1.5, epsilon=0.01)
    return net.Softmax(normal), [{"x": net.random(n, size)} for n in (1, 11, 3000)]


@case(("ArgMax", 0), ("ArgMin", 1))
def position(net, op, last):
    found = getattr(net, op)(net.input("x", ["n", 9]), axis=1, select_last_index=last)
    return found, [{"x": net.random(41, 9).round()}]


@case()
def movement(net):
    x = net.input("x", ["n", 6, 5])
    backwards = net.Transpose(net.Slice(x, [-1], [-99], [1], [-2]), perm=(0, 2, 1))
    joined = net.Concat(backwards, net.Transpose(net.Pad(x, [0, 1, 0, 0, 2, 0], 7.0), perm=(0, 2, 1)), axis=2)
    feeds = [{"x": net.random(n, 6, 5), "i": net.rng.integers(-5, 5, (n, 2))} for n in (1, 9)]
    return net.Gather(joined, net.input("i", ["n", 2], np.int64), axis=1), feeds


@case((8, 8, None), (32, 32, ("b", 1, 1, "k")), (5, 13, (1, 2, "q", "k")))
def attention(net, depth, features, mask):
    shapes = {"q": ("b", 2, "q", depth), "k": ("b", 2, "k", depth), "v": ("b", 2, "k", features)}
    shapes |= {"m": mask} if mask else {}
    for name, shape in shapes.items():
        net.input(name, shape)
    scores = net.Div(net.MatMul("q", net.Transpose("k", perm=(0, 1, 3, 2))), 3.0)
    sizes = [dict(zip("bqk", values)) for values in ((1, 1, 1), (2, 1, 37), (1, 4, 9), (2, 7, 19), (3, 70, 45))]
    sizes.append({"b": 1, "q": 290, "k": 1301})  # blocks of keys, and chunks of several groups
    feeds = [{name: net.random(*(s.get(dim, dim) for dim in shape)) for name, shape in shapes.items()} for s in sizes]
    return net.MatMul(net.Softmax(net.Add(scores, "m") if mask else scores), "v"), feeds


@case(
    (6, 20, (16,), {"strides": (8,), "pads": (4, 4)}),
    (5, 7, (2, 2), {"strides": (2, 2)}),
    (4, 6, (3, 3), {"strides": (2, 2), "pads": (1, 1, 1, 1), "output_padding": (1, 1), "group": 2}),
    (3, 3, (3, 2), {"strides": (2, 3), "dilations": (2, 2), "pads": (1, 0, 2, 0), "group": 3}),
    (2, 9, (1, 3), {"strides": (2, 1), "output_padding": (1, 0)}),
    (3, 2, (3, 4, 2), {"strides": (2, 2, 1), "auto_pad": "SAME_LOWER"}),
)
def transposed_convolution(net, channels, filters, kernel, attrs):
    weights = net.random(channels, filters // attrs.get("group", 1), *kernel, scale=0.3)
    x = net.input("x", ["n", channels, *"hwd"[: len(kernel)]])
    feeds = [{"x": net.random(n, channels, *sizes[: len(kernel)])} for n, sizes in ((1, (1, 1, 1)), (2, (17, 6, 3)))]
    return net.Tanh(net.ConvTranspose(x, weights, net.random(filters), **attrs)), feeds


@case(
    ("nearest", "asymmetric", "floor", (1, 1, 2, 2)),
    ("nearest", "half_pixel", "round_prefer_floor", (1, 2, 0.5, 1.5)),
    ("nearest", "align_corners", "round_prefer_ceil", (1, 1, 3, 0.75)),
    ("linear", "half_pixel", "ceil", (1, 1, 2, 2.5)),
    ("linear", "pytorch_half_pixel", "floor", (1, 1, 0.25, 4)),
    ("linear", "align_corners", "floor", (1, 1, 1, 3)),
)
def resize(net, mode, transform, rounding, scales):
    attrs = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": rounding}
    x, scales = net.input("x", ["n", 19, "h", "w"]), np.array(scales, np.float32)
    channels_last = net.MaxPool(x, kernel_shape=(1, 1))
    both = net.Add(*(net.Resize(source, "", scales, **attrs) for source in (x, channels_last)))
    return both, [{"x": net.random(*shape)} for shape in ((1, 19, 4, 2), (2, 19, 9, 37))]


@case((0,), (1,), (-1,))
def gather_elements(net, axis):
    shape = ["a", 3, "c"]
    shape[axis] = "k"
    picked = net.GatherElements(net.input("x", ["a", 3, "c"]), net.input("i", shape, np.int32), axis=axis)
    feeds = []
    for sizes in ([1, 3, 1], [5, 3, 1100]):
        x, bound, sizes[axis] = net.random(*sizes), sizes[axis], 21
        feeds.append({"x": x, "i": net.rng.integers(-bound, bound, sizes, np.int32)})
    return picked, feeds


@case((0, 1), (0, 3), (1, 1), (1, 2))
def gather_nd(net, batch_dims, depth):
    x, indices = net.input("x", ["n", 4, 37]), net.input("i", ["n", "k", depth], np.int64)
    feeds = [{"x": net.random(n, 4, 37), "i": net.rng.integers(-4, 4, (n, k, depth))} for n, k in ((4, 1), (5, 43))]
    return net.GatherND(x, indices, batch_dims=batch_dims), feeds


@case((0, 0, 0), (1, 1, 0), (-1, 0, 1), (2, 1, 1))
def running_sum(net, axis, exclusive, reverse):
    total = net.CumSum(net.input("x", ["a", "b", "c"]), axis, exclusive=exclusive, reverse=reverse)
    return total, [{"x": net.random(*shape)} for shape in ((1, 1, 1), (3, 7, 45))]


@case(("constant",), ("reflect",), ("edge",), ("wrap",))
def padding_by_sizes(net, mode):
    x = net.input("x", ["n", 3, "w"])
    width = net.Sub(net.Shape(x, start=2), 4 if mode == "constant" else 1)
    pads = net.Concat([0, 4], width, [1, 0], net.Mul(width, 0 if mode == "constant" else 2), axis=0)
    return net.Pad(x, pads, 2.5, mode=mode), [{"x": net.random(2, 3, w)} for w in (3, 4, 41)]


@case((0, -2), (1, 1))
def tiled_triangle(net, upper, diagonal):
    x = net.input("x", ["n", "r", "c"])
    counted = net.Cast(net.Range(3, net.Add(net.Mul(net.Gather(net.Shape(x), 2), 2), 3), 2), to=1)
    tiled = net.Tile(net.Trilu(net.Add(x, counted), diagonal, upper=upper), [2, 1, 3])
    return tiled, [{"x": net.random(*shape)} for shape in ((1, 1, 1), (2, 5, 19))]


@case(("DCR", "CRD"), ("CRD", "DCR"))
def pixel_blocks(net, spread, stacked):
    wide = net.DepthToSpace(net.input("x", ["n", 27, 2, 10]), blocksize=3, mode=spread)
    return net.DepthToSpace(net.SpaceToDepth(wide, blocksize=2), blocksize=2, mode=stacked), [
        {"x": net.random(2, 27, 2, 10)}
    ]


@case(((1, 0, 2),), ((0, 2, 1),), ((2, 1, 0),))
def transposition(net, perm):
    feeds = [{"x": net.random(a, 13, c)} for a, c in ((1, 1), (3, 8), (70, 141))]
    return net.Concat(
        net.Transpose(net.input("x", ["a", 13, "c"]), perm=perm), net.Transpose("x", perm=perm), axis=0
    ), feeds


@case(("none",), ("add",), ("max",))
def scatters(net, reduction):
    x, rows, columns = net.input("x", ["n", 21]), net.input("i", ["k", 1], np.int64), net.input("j", ["n", 5], np.int32)
    by_rows = net.ScatterND(x, rows, net.input("u", ["k", 21]), reduction=reduction)
    feeds = [
        {"x": net.random(n, 21), "u": net.random(k, 21), "v": net.random(n, 5)}
        | {"i": net.rng.integers(-n, n, (k, 1)), "j": net.rng.integers(-21, 21, (n, 5), np.int32)}
        for n, k in ((1, 1), (9, 30))
    ]
    return net.ScatterElements(by_rows, columns, net.input("v", ["n", 5]), axis=1, reduction=reduction), feeds


@case((1, 1, "f4"), (5, 1, "f4"), (5, 0, "f4"), (7, 0, "i8"), (3, 1, "u1"))
def top_k(net, k, largest, dtype):
    values = net.TopK(net.input("x", ["n", "c", 2], dtype), [k], axis=1, largest=largest)
    net.nodes[-1].output.append("positions")
    feeds = [{"x": net.rng.integers(0, 30, shape).astype(dtype)} for shape in ((1, 7, 2), (40, 101, 2))]
    if dtype == "f4":
        feeds[1]["x"][::3, 50:53, 0] = [np.nan, np.inf, -np.inf]
    return net.Concat(net.Cast(values, to=1), net.Cast("positions", to=1), axis=1), feeds


@case(("zeros", 0, 21), ("zeros", 1, 1), ("border", 0, 3), ("border", 1, "c"))
def grid_sample(net, padding, aligned, channels):
    x, grid = net.input("x", ["n", channels, "h", "w"]), net.input("g", ["n", "a", "b", 2])
    depth = 18 if channels == "c" else channels
    feeds = [{"x": net.random(n, depth, h, w), "g": net.random(n, w, 6, 2)} for n, h, w in ((1, 1, 1), (2, 5, 9))]
    feeds[1]["g"][0, 0, :4, 0] = [1e30, -1e30, 1, -1]
    return net.GridSample(x, grid, padding_mode=padding, align_corners=aligned), feeds


@case(("i8", 0), ("i4", 1), ("u1", 0))
def integer_division(net, dtype, fmod):
    x, bounds = net.input("x", ["n", 3], dtype), np.iinfo(dtype)
    numbers = net.rng.integers(bounds.min, bounds.max, (50, 3), dtype)
    numbers[:2] = [[bounds.min], [bounds.max]]
    rest = net.Mod(x, np.array([1, 7, 100], dtype), fmod=fmod)
    return net.Concat(net.Div(x, np.array(3, dtype)), rest, axis=1), [{"x": numbers}]


@case()
def rotary_angles(net):
    """Of every other element, behind a product, and with some that only the C library can reduce."""
    pairs = net.Slice(net.input("x", ["n", "c"]), [1], [2**62], [1], [2])
    angles = net.MatMul(net.Unsqueeze(net.Round(net.Sin(pairs)), [2]), net.random(1, 20, scale=1e6).round(-6))
    feeds = [{"x": net.random(*shape)} for shape in ((1, 2), (3, 90))]
    return net.Pow(net.Add(net.Cos(angles), 2.0), 1.7), feeds


@case((-1,), (0,))
def one_hot(net, axis):
    y = net.OneHot(net.input("i", ["n", 2], np.int64), 11, np.float32([-1, 3]), axis=axis)
    return y, [{"i": np.array([[0, 10], [-1, -11], [11, -12], [2**32, -(2**63)]])}]


@case((0, "half_pixel", 70), (2, "output_half_pixel", 3))
def regions(net, ratio, mode, channels):
    """Some lie outside the image, and some are inside out."""
    inputs = net.input("x", [2, channels, "h", "w"]), net.input("r", ["n", 4]), net.input("i", ["n"], np.int64)
    attrs = {"output_height": 2, "output_width": 3, "spatial_scale": 0.8, "coordinate_transformation_mode": mode}
    feeds = [
        {"x": net.random(2, channels, *sides), "r": net.random(n, 4, scale=6) + 4, "i": net.rng.integers(0, 2, n)}
        for n, sides in ((1, (1, 1)), (60, (9, 14)))
    ]
    return net.RoiAlign(*inputs, sampling_ratio=ratio, **attrs), feeds


@case(("MaxPool", 2, 0), ("MaxPool", 1, 1), ("AveragePool", 2, 1))
def pool_along_rows(net, op, stride, pad):
    x = net.input("x", ["n", 3, "h", 75])
    pooled = getattr(net, op)(x, kernel_shape=(3, 3), strides=(stride, stride), pads=(pad,) * 4)
    return pooled, [{"x": net.random(2, 3, 6, 75)}]


@case(("u1", "n"), ("i1", 45))
def activation_by_table(net, dtype, width):
    x = net.DequantizeLinear(net.input("x", ["m", width], dtype), 0.03, np.array(100, dtype))
    y = net.QuantizeLinear(net.Sin(x), 0.008, np.array(99, dtype))
    return y, [{"x": np.arange(45 * 7).astype(dtype).reshape(7, 45)}]
