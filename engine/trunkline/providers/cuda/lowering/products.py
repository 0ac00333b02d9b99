"""Products, convolutions and pools."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from trunkline.graph import Node
from trunkline.graph.dims import product, symbols_in
from trunkline.ops.windows import Window, window_of
from trunkline.passes.fusion import Group
from trunkline.providers.cuda.kernel import F32, Kernel, is_float
from trunkline.providers.cuda.kernels import tiles
from trunkline.providers.cuda.kernels.loop_nest import loop_nest
from trunkline.providers.cuda.kernels.product import Arithmetic, Product, multiply
from trunkline.providers.cuda.kernels.windows import Pool, pool
from trunkline.providers.cuda.launch import LibraryCall, SizeOf, Variant
from trunkline.providers.cuda.lowering.registry import CudaLowering, native, suits_matrix_units
from trunkline.providers.lowering import channels_last, has_known_window
from trunkline.providers.strided import View
from trunkline.providers.terms import Term, expression

TILES_TIMED = 4
_LEAST_BLAS_WORK = 1 << 29
"""Multiplications. Below this, the pass that a library needs for the epilogue costs more than it could save."""


def _generated(low: CudaLowering, p: Product) -> Callable[[SizeOf], list[Kernel]]:
    target = low.target
    kernel = cache(partial(multiply, target, p))

    def kernels(size: SizeOf) -> list[Kernel]:
        ranked = tiles.ranked(target, p.arithmetic, tuple(map(size, p.sizes)))
        return list(map(kernel, ranked[:TILES_TIMED]))

    return kernels


def _epilogue_in_place(low: CudaLowering, group: Group) -> list[Kernel]:
    """What follows a library's call, which leaves the bare product in the group's output."""
    out = low.view(group.output)
    result = expression(group, lambda value: low.view(value).broadcast(out.shape), Term.load(out))
    return [loop_nest(low.target, result, out, ())] if group.nodes else []


def _is_plain(*views: View) -> bool:
    """Whether a library may treat each as its whole buffer, at the size of any bucket."""
    return all(view.is_row_major and view.is_whole_buffer for view in views)


@native("MatMul", when=suits_matrix_units, epilogue=True, multiplies=2)
def lower_matmul(low: CudaLowering, group: Group) -> None:
    assert group.anchor
    arithmetic, (a, b, out, epilogue) = low.arithmetic(group.anchor), low.matrices(group)
    batch_rank = b.rank - 2
    if b.buffer.weight:  # the matrix units want the inner axis contiguous
        swap = [*range(batch_rank), batch_rank + 1, batch_rank]
        b = low.operand(b.permuted(swap), arithmetic).permuted(swap)
    b = b.broadcast((*out.shape[:batch_rank], *b.shape[-2:]))
    p = Product(a, b, out, epilogue, arithmetic, b_is_prepared=b.buffer.weight in low.on_device)
    device, after = low.device, _epilogue_in_place(low, group)

    def with_blas(size: SizeOf, generated: list[Variant]) -> list[Variant]:
        sizes = [size(dim) for dim in p.sizes[1:]]
        if int(product(sizes)) < _LEAST_BLAS_WORK:
            return generated
        return [*generated, [device.blas.product(p.a, p.b, p.out, sizes, arithmetic), *after]]

    fits_blas = batch_rank == 0 and not symbols_in(b.shape) and a.dtype == b.dtype == arithmetic.dtype
    low.add_variants(_generated(low, p), with_blas if fits_blas and _is_plain(p.a, b.permuted([1, 0]), out) else None)


def _is_convolution(node: Node) -> bool:
    return suits_matrix_units(node) and has_known_window(node) and not symbols_in(node.input(1).shape)


@native("Conv", when=_is_convolution, epilogue=True, multiplies=2)
def lower_conv(low: CudaLowering, group: Group) -> None:
    node = group.anchor
    assert node
    window, groups, last = window_of(node), node.attrs["group"], channels_last(node.output.rank)
    x, weights = (low.view(value).permuted(last) for value in node.operands)
    if groups > 1 and x.shape[-1] == weights.shape[0] == groups:
        by_tap = low.operand(weights.permuted([*range(1, weights.rank), 0]), Arithmetic(F32))
        _lower_pool(low, group, low.reshaped(by_tap, (product(window.kernel), groups)))
        return
    arithmetic, channels = low.arithmetic(node), int(weights.shape[-1])
    # A pixel's channels are widened to what the device can fetch in one piece, as for the three of an image.
    width = None if groups > 1 else 4 if channels <= 4 else -(-channels // 8) * 8
    x, weights = (low.operand(view, arithmetic, width) for view in (x, weights))
    out = low.new(group.output, last).permuted(last)

    def by_group(view: View) -> View:
        """[image, position..., channel] as [group, image, position..., channel within the group]."""
        return view.split(view.rank - 1, groups).permuted([view.rank - 1, *range(view.rank - 1), view.rank])

    b = low.reshaped(weights, (groups, weights.shape[0] // groups, product(weights.shape[1:]))).permuted([0, 2, 1])
    epilogue = expression(group, lambda value: by_group(low.view(value).broadcast(group.domain).permuted(last)))
    p = Product(by_group(x), b, by_group(out), epilogue, arithmetic, window, b.buffer.weight in low.on_device)
    low.add_variants(_generated(low, p), _with_dnn(low, group, (x, weights, out), window))


def _with_dnn(
    low: CudaLowering, group: Group, tensors: Sequence[View], window: Window
) -> Callable[[SizeOf, list[Variant]], list[Variant]] | None:
    """cuDNN plans for exact image sizes, so it is only asked when the batch is all that varies."""
    assert group.anchor
    x, _, out = tensors
    device, search, arithmetic = low.device, low.options.convolution_search, low.arithmetic(group.anchor)
    if search == "DEFAULT" or x.rank != 4 or symbols_in(x.shape[1:]) or out.dtype != x.dtype or not _is_plain(*tensors):
        return None
    after = _epilogue_in_place(low, group)

    def variants(size: SizeOf, generated: list[Variant]) -> list[Variant]:
        calls: list[LibraryCall] = device.dnn.convolutions(tensors, window, arithmetic, size)
        plans: list[Variant] = [[call, *after] for call in calls]
        return plans[:1] if plans and search == "HEURISTIC" else [*generated, *plans]

    return variants


def _is_pool(node: Node) -> bool:
    return len(node.types) == 1 and has_known_window(node) and (node.op == "MaxPool" or is_float(node.output.dtype))


@native("MaxPool", "AveragePool", when=_is_pool, epilogue=True)
def _lower_pool(low: CudaLowering, group: Group, weights: View | None = None) -> None:
    node = group.anchor
    assert node
    last = channels_last(node.output.rank)
    x, out = low.view(node.input(0)).permuted(last), low.new(group.output, last).permuted(last)
    epilogue = expression(group, lambda value: low.view(value).broadcast(group.domain).permuted(last))
    counts_padding = bool(node.attrs.get("count_include_pad"))
    x = x if x.strides[-1] in (0, 1) else low.dense(x)
    low.add(pool(low.target, Pool(node.op, x, out, epilogue, window_of(node), weights, counts_padding)))
