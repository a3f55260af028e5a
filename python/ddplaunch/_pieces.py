"""Cuts a traced graph at the borders of its blocks. The model itself is not changed."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx, nn

from ddplaunch import _compat
from ddplaunch._errors import ExportError
from ddplaunch._sizes import Sizes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The file checks sizes and dtypes before it runs anything.
CHECKS = ("aten._assert_scalar", "aten._assert_tensor_metadata", "aten.sym_constrain_range")


@dataclass
class Piece:
    """One call of a block, or what lies between two of them.

    Only tensors can pass between compiled graphs. So the first input of each is an empty tensor
    whose shape is 0 followed by the dynamic sizes, and the graph computes its numbers from that.
    """

    block: str  # Its path in the model, or "".
    graph: fx.GraphModule
    inputs: list[fx.Node]  # These are nodes of the whole graph.
    outputs: list[fx.Node]
    # The inputs that it changes in place. It changes a copy, and returns that after `outputs`.
    copied: list[int] = field(default_factory=list)
    passed_on: list[int] = field(default_factory=list)

    def describe(self) -> str:
        return f"block '{self.block}'" if self.block else "the model outside its blocks"

    def results(self) -> list[fx.Node]:
        return [*self.outputs, *(self.inputs[index] for index in self.passed_on)]

    def run(self, sizes: Tensor, *inputs: Tensor) -> list[Tensor]:
        own = [t.clone() if index in self.copied else t for index, t in enumerate(inputs)]
        results: list[Tensor] = []
        for result in (*self.graph(sizes, *own), *(own[index] for index in self.passed_on)):
            # AOTAutograd leaves the gradient of such a result to its Python wrapper.
            is_alias = _compat.is_view(result) or any(result is t for t in (*inputs, *results))
            results.append(result.clone() if is_alias else result)
        return results


def source_of(node: fx.Node) -> str:
    lines = (node.stack_trace or "").strip().splitlines()
    places = [index for index, line in enumerate(lines) if line.lstrip().startswith("File ")]
    place = " ".join(line.strip() for line in lines[places[-1] :][:2]) if places else ""
    return f"{node.target} ({place})" if place else str(node.target)


def is_computation(node: fx.Node) -> bool:
    return (
        node.op == "call_function"
        and not isinstance(node.meta.get("val"), SYMBOLIC)
        and not str(node.target).startswith(CHECKS)
    )


def require_static_results(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.meta.get("unbacked_bindings"):
            raise ExportError(
                f"{source_of(node)} gives a size or a number that depends on a tensor's values. "
                "Use an operator of fixed shape there, such as torch.where, or multiply by a mask."
            )


def block_call_of(node: fx.Node, blocks: Mapping[str, str]) -> tuple[str, str]:
    """The outermost block around the node, and a key that tells its calls apart."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    for key, (path, _) in node.meta.get("nn_module_stack", {}).items():
        if path in blocks:
            return blocks[path], key
    return "", ""


def extract(whole: fx.GraphModule, nodes: Sequence[fx.Node], block: str, sizes: Sizes) -> Piece:
    graph, root = fx.Graph(), nn.Module()
    carrier = graph.placeholder("sizes")
    inside = set(nodes)
    inputs = list(
        dict.fromkeys(
            used
            for node in nodes
            for used in node.all_input_nodes
            if used not in inside and isinstance(used.meta.get("val"), Tensor)
        )
    )
    copies: dict[fx.Node, Any] = {
        node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)
    }

    def copy_of(node: fx.Node) -> Any:
        if node.op == "get_attr":  # The body of a no_grad or autocast scope.
            name = f"body_{len(list(root.children()))}"
            root.add_module(name, whole.get_submodule(str(node.target)))
            return graph.get_attr(name)
        if node not in copies:
            copies[node] = _compat.compute_size(node.meta["val"], carrier, sizes.number_of)
        return copies[node]

    for node in nodes:
        copies[node] = graph.node_copy(node, copy_of)
        copies[node].meta = {"stack_trace": node.stack_trace}
    outputs = [node for node in nodes if is_used_outside(node, inside)]
    graph.output(tuple(copies[node] for node in outputs))
    return Piece(block, fx.GraphModule(root, graph), inputs, outputs)


def is_used_outside(node: fx.Node, inside: set[fx.Node]) -> bool:
    return any(
        user not in inside and (is_computation(user) or user.op == "output") for user in node.users
    )


def cut(whole: fx.GraphModule, blocks: Mapping[str, str], sizes: Sizes) -> list[Piece]:
    """`blocks` maps each path of a block in the traced module to the block's name."""
    require_static_results(whole.graph)
    computations = [node for node in whole.graph.nodes if is_computation(node)]
    return [
        extract(whole, list(nodes), block, sizes)
        for (block, _), nodes in groupby(computations, lambda node: block_call_of(node, blocks))
    ]


def fingerprint(module: fx.GraphModule) -> str:
    """Equal for graphs that compute the same. Their inputs' layouts are no part of it."""
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def action(node: fx.Node) -> object:
        if node.op != "get_attr":
            return node.op if node.op == "placeholder" else str(node.target)
        value = operator.attrgetter(str(node.target))(module)
        return fingerprint(value) if isinstance(value, fx.GraphModule) else value.tolist()

    def reference(node: fx.Node) -> str:
        return f"%{numbers[node]}"

    return repr(
        [(action(node), fx.node.map_arg((node.args, node.kwargs), reference)) for node in numbers]
    )
