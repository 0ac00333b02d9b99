"""The graph, its types, and loading from ONNX files."""

from trunkline.graph.dims import Dim, Expr
from trunkline.graph.ir import OPAQUE, UNKNOWN, Graph, Node, Type, Unknown, Value

__all__ = ["OPAQUE", "UNKNOWN", "Dim", "Expr", "Graph", "Node", "Type", "Unknown", "Value"]
