"""Turns a piece into a forward and a backward graph that take and return only tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, fx

from ddplaunch import _compat
from ddplaunch._compat import CAST, inputs_of, outputs_of
from ddplaunch._errors import ExportError
from ddplaunch._pieces import Piece, source_of
from ddplaunch._trace import Trace, size_carrier


@dataclass
class GraphPair:
    """docs/compiled-format.md describes the fields. No index counts the carrier of the sizes."""

    forward: fx.GraphModule
    backward: fx.GraphModule | None
    outputs: int
    written: list[int]
    saved: list[int] = field(default_factory=list)
    differentiable: list[int] = field(default_factory=list)
    gradients: list[int] = field(default_factory=list)


def take_16_bit_weights(weights: Sequence[int], dtype: torch.dtype | None, joint: fx.Graph) -> None:
    """Leaves autocast's casts of weights to C++, so that FSDP can all-gather them in 16 bits."""
    inputs, outputs = inputs_of(joint), outputs_of(joint)
    first_gradient = len(outputs) - sum(not _compat.is_tangent(node) for node in inputs)
    for index in weights:
        weight, gradient = inputs[1 + index], outputs[first_gradient + 1 + index]
        casts = list(weight.users)
        if not casts or any(cast.target is not CAST or cast.args[1] != dtype for cast in casts):
            continue
        if gradient is not None:
            if gradient.target is not CAST or gradient.args[0].meta["val"].dtype != dtype:
                continue
            outputs[first_gradient + 1 + index] = gradient.args[0]
        weight.meta["val"] = casts[0].meta["val"]
        for cast in casts:
            cast.replace_all_uses_with(weight)
    joint.output_node().args = (outputs,)
    joint.eliminate_dead_code()


def require_known_operators(graph: fx.Graph) -> None:
    for node in graph.nodes:
        namespace = getattr(node.target, "namespace", "aten")
        if namespace not in ("aten", "prims", "inductor", "higher_order"):
            raise ExportError(
                f"the model calls {source_of(node)}, which is no operator of LibTorch. Write that "
                "part with PyTorch's own operators, or keep it outside the exported model."
            )


def connect(pair: GraphPair, backward: fx.GraphModule, trace: Trace) -> None:
    """Gives backward the inputs (sizes, saved tensors, tangents), and forward those results."""
    forward_inputs = inputs_of(pair.forward.graph)
    outputs = outputs_of(pair.forward.graph)
    results = outputs[: pair.outputs]
    by_name = {node.name: node for node in (*forward_inputs, *outputs[pair.outputs :])}
    graph = fx.Graph()
    carrier = graph.placeholder("sizes")
    carrier.meta["val"] = forward_inputs[0].meta["val"]
    copies: dict[fx.Node, fx.Node] = {}
    numbers = []
    for node in sorted(inputs_of(backward.graph), key=_compat.is_tangent):
        if not isinstance(node.meta["val"], Tensor):
            numbers.append(node)
            continue
        if node.name == forward_inputs[0].name:
            copies[node] = carrier
            continue
        copies[node] = graph.placeholder(node.name)
        if _compat.is_tangent(node):
            copies[node].meta["val"] = node.meta["val"]
            pair.differentiable.append(_compat.output_of_tangent(node))
            continue
        source = by_name[node.name]
        copies[node].meta["val"] = source.meta["val"]
        if source not in (*forward_inputs, *results):
            results.append(source)
        pair.saved.append([*forward_inputs[1:], *results].index(source))
    for node in numbers:
        copies[node] = _compat.compute_size(node.meta["val"], carrier, trace.sizes.number_of)
    gradients: Sequence[fx.Node | None] = graph.graph_copy(backward.graph, copies)[1:]  # type: ignore[assignment, index]
    pair.gradients = [index for index, node in enumerate(gradients) if node is not None]
    graph.output(tuple(node for node in gradients if node is not None))
    pair.backward = fx.GraphModule(backward, graph)
    pair.forward.graph.output_node().args = (tuple(results),)
    pair.forward.recompile()


def differentiate(
    piece: Piece, inputs: Sequence[tuple[Tensor, bool]], weights: Sequence[int], trace: Trace
) -> GraphPair:
    """Each input is a fake tensor, and whether it needs a gradient."""
    subject = trace.subject
    with trace.fake_mode:
        fakes = [size_carrier(trace.sizes.values, subject.device)]
        fakes += [_compat.fake_like(fake).requires_grad_(needs) for fake, needs in inputs]
    with subject.casts():
        forward, backward = _compat.differentiate(
            piece.run,
            fakes,
            trace.fake_mode,
            partial(take_16_bit_weights, weights, subject.autocast),
        )
    placeholders = inputs_of(forward.graph)[1:]
    copies = forward.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    written = sorted({placeholders.index(node.args[0]) for node in copies})
    pair = GraphPair(forward, None, len(piece.results()), written)
    require_known_operators(forward.graph)
    if backward is not None:
        require_known_operators(backward.graph)
        connect(pair, backward, trace)
    return pair
