"""Ranks the ways to cut a product into tiles. The estimate only has to put the best among the few that get timed."""

from trunkline.providers.cuda.kernel import COUNTERS, F32, Target
from trunkline.providers.cuda.kernels.product import Arithmetic, Tile

_HALF = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 64, 64, 4, 3),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(64, 32, 128, 4, 4),
    Tile(16, 32, 128, 2, 4),
)
_SINGLE = (
    Tile(128, 128, 32, 8, 3),
    Tile(128, 64, 32, 4, 3),
    Tile(128, 64, 32, 8, 3),
    Tile(64, 64, 32, 4, 3),
    Tile(64, 32, 64, 4, 3),
    Tile(16, 32, 64, 2, 3),
)
_SPLITS = (1, 2, 4, 8)
# In cycles of one multiprocessor.
_BYTES_A_CYCLE = 40
_HALF_PRODUCTS_A_CYCLE = 2048
_STEP_LATENCY = 250
_JOIN_LATENCY = 2000


def ranked(target: Target, arithmetic: Arithmetic, sizes: tuple[int, ...]) -> list[Tile]:
    """Best first. `sizes` are the matrices, rows, columns and inner size."""
    matrices, rows, columns, depth = sizes
    costs: dict[Tile, float] = {}
    for tile in _SINGLE if arithmetic.dtype == F32 else _HALF:
        count = matrices * -(-rows // tile.rows) * -(-columns // tile.columns)
        if _step_bytes(tile, arithmetic) * (tile.stages + (arithmetic.dtype == F32)) > target.shared_bytes:
            continue
        for splits in _SPLITS:
            occupied = count * splits > min(2 * target.processors, int(COUNTERS.nbytes) // 4)
            if splits == 1 or not (occupied or depth < 2 * splits * tile.depth):
                split = tile._replace(splits=splits)
                costs[split] = -(-count * splits // target.processors) * _cycles(split, arithmetic, depth)
    return sorted(costs, key=costs.__getitem__)


def _step_bytes(tile: Tile, arithmetic: Arithmetic) -> int:
    return (tile.rows + tile.columns) * tile.depth * arithmetic.dtype.itemsize


def _cycles(tile: Tile, arithmetic: Arithmetic, depth: int) -> float:
    passes = 1 if arithmetic.dtype != F32 else 2 if arithmetic.mode == "tf32" else 6
    products = max(tile.rows, 64) * tile.columns * tile.depth * passes
    step = max(products / _HALF_PRODUCTS_A_CYCLE, _step_bytes(tile, arithmetic) / _BYTES_A_CYCLE, _STEP_LATENCY)
    stores = tile.rows * tile.columns * 4 / _BYTES_A_CYCLE
    if tile.rows * tile.columns > 128 * 128:
        stores *= 3  # no second program fits beside it, to multiply while it stores
    joining = _JOIN_LATENCY + stores * tile.splits if tile.splits > 1 else 0
    return -(-depth // (tile.depth * tile.splits)) * step + stores + joining
