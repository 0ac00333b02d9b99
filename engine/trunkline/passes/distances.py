"""skl2onnx spells a distance matrix as a Scan over the training rows. As one operator it is native, and batches."""

from trunkline.graph import Graph, Node, Value
from trunkline.ops.builder import Builder
from trunkline.ops.registry import INTERNAL
from trunkline.passes.rewrite import Rules

RULES = Rules()
_LAYOUTS = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")


@RULES.on("Scan")
def scanned_distances(g: Builder, node: Node) -> list[Value] | None:
    if len(node.inputs) != 2 or len(node.types) != 2 or node.captures or node.attrs["num_scan_inputs"] != 1:
        return None
    if any(any(node.attrs.get(name, ())) for name in _LAYOUTS) or not _is_distance(node.attrs["body"]):
        return None
    rows, others = node.operands
    if (
        (rows.rank, others.rank) != (2, 2)
        or rows.dtype != others.dtype
        or rows.dtype.name not in ("float32", "float64")
    ):
        return None
    if rows.shape[1] != others.shape[1]:
        return None
    columns = g.op("Transpose", others, perm=(1, 0))
    return [rows, g.op("Transpose", g.op("SquaredDistances", rows, columns, domain=INTERNAL), perm=(1, 0))]


def _is_distance(body: Graph) -> bool:
    """Whether it keeps its state, and gives each of the state's rows' squared distance from the scanned row."""
    if len(body.inputs) != 2 or len(body.outputs) != 2 or _unwrapped(body.outputs[0]) != body.inputs[0]:
        return False
    total = _unwrapped(body.outputs[1]).made_by("ReduceSumSquare")
    if total is None or total.attrs.get("keepdims", 1):
        return False
    axes = total.input(1).array.tolist() if total.optional(1) else list(total.attrs.get("axes", ()))
    difference = total.input(0).made_by("Sub")
    return axes in ([1], [-1]) and difference is not None and set(difference.inputs) == set(body.inputs)


def _unwrapped(value: Value) -> Value:
    while identity := value.made_by("Identity"):
        value = identity.input(0)
    return value
