"""From a file and a session's options to the canonical model that the session keeps."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import onnx

from trunkline import errors
from trunkline.errors import InvalidArgument
from trunkline.graph import Graph, Node
from trunkline.graph.ir import subgraphs
from trunkline.graph.model import Model, Port, load
from trunkline.ops import standard
from trunkline.ops.registry import INTERNAL, find
from trunkline.passes.pipeline import canonicalise, signature_of
from trunkline.session import config, custom
from trunkline.session.options import SessionOptions

Source: TypeAlias = str | os.PathLike[str] | bytes | Model


def canonical_model(source: Source, options: SessionOptions, optimise: bool) -> Model:
    if isinstance(source, Model):
        model = source
    else:
        keys = config.EXTERNAL_DATA_ROOT, "session.model_external_initializers_file_folder_path"
        root, folder = (Path(options.config[key]) if options.config.get(key) else None for key in keys)
        model = load(source, options.initializers, root, folder)
        _require_operators(model.graph)
    _set_priorities(model.graph, config.node_priorities(options), from_file=model is not source)
    inputs, outputs = (tuple(_overridden(port, options) for port in ports) for ports in (model.inputs, model.outputs))
    # An input declared without dimensions may be given some, so the canonical graph must not count on its rank.
    signature = signature_of([replace(port, dims=port.dims or None) for port in inputs])
    graph = canonicalise(model.graph, signature, optimise=optimise)
    return replace(model, graph=graph, inputs=inputs, outputs=outputs)


def _overridden(port: Port, options: SessionOptions) -> Port:
    dims = list(port.dims or ())
    for axis, (dim, denotation) in enumerate(zip(dims, port.denotations or [""] * len(dims))):
        asked = options.sizes_by_name.get(str(dim)), options.sizes_by_denotation.get(denotation.lower())
        sizes = {size for size in (dim, *asked) if isinstance(size, int)}
        if len(sizes) > 1:
            raise InvalidArgument(f"axis {axis} of {port.name!r} is given two sizes: {sorted(sizes)}")
        dims[axis] = sizes.pop() if sizes else dim
    return replace(port, dims=tuple(dims)) if dims else port


def _set_priorities(graph: Graph, priorities: Mapping[str, int], from_file: bool) -> None:
    """An ensemble may be given a member's options, which can name nodes that it has left out."""
    if not priorities:
        return
    nodes = list(_all_nodes(graph))
    if from_file and (unknown := priorities.keys() - {node.name for node in nodes}):
        raise InvalidArgument(f"a priority is set for {min(unknown)!r}, but the model has no such node")
    for node in nodes:
        node.priority = priorities.get(node.name, node.priority)


def _require_operators(graph: Graph) -> None:
    if not (unsupported := [node for node in _all_nodes(graph) if not _supported(node)]):
        return
    broken = custom.load_installed()
    if missing := {f"{node.kind} (opset {node.version})" for node in unsupported if not _supported(node)}:
        note = f"; the installed operators of {broken} failed to load" if broken else ""
        raise errors.NotImplemented(
            f"the model uses operators that are not supported: {', '.join(sorted(missing))}{note}"
        )


def _supported(node: Node) -> bool:
    if not node.domain and (node.version or 0) > onnx.defs.onnx_opset_version():
        return False  # an opset yet to come may give the operator another meaning
    return node.domain != INTERNAL and (find(node) is not None or standard.has_function(node))


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in subgraphs(node).values():
            yield from _all_nodes(body)
