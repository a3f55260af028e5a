"""Compiles each distinct graph once, and lists the calls that make up a mode."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, fx

from ddplaunch import _compat
from ddplaunch._errors import explained
from ddplaunch._graphs import GraphPair, differentiate
from ddplaunch._pieces import Piece, fingerprint
from ddplaunch._sizes import Expression, Sizes
from ddplaunch._trace import Trace

Json = dict[str, object]


@dataclass(frozen=True)
class Value:
    source: list[object]  # As the file names it.
    fake: Tensor
    requires_grad: bool


@dataclass
class Program:
    """The parts of the manifest that the modes share, and their code."""

    graphs: list[Json] = field(default_factory=list)
    code: list[tuple[bytes, bytes]] = field(default_factory=list)
    conditions: dict[str, Expression] = field(default_factory=dict)
    _code_numbers: dict[str, int] = field(default_factory=dict)

    def add_mode(self, trace: Trace, conditions: Mapping[str, Expression]) -> Json:
        entries = trace.subject.state.entries
        values = {}
        for node, index in trace.state_at.items():
            is_trainable = (
                entries[index].kind == "parameter" and entries[index].tensor.requires_grad
            )
            values[node] = Value(["state", index], node.meta["val"], is_trainable)
        for index, example in enumerate(trace.subject.signature.inputs.values()):
            node = trace.inputs[index]
            values[node] = Value(["input", index], node.meta["val"], example.requires_grad)

        calls: list[Json] = []
        results = 0
        pairs: dict[str, GraphPair] = {}
        for piece in trace.pieces:
            inputs = [values[node] for node in piece.inputs]
            layouts = [(trace.sizes.layout(v.fake), v.requires_grad, v.source[0]) for v in inputs]
            key = repr((fingerprint(piece.graph), piece.copied, piece.passed_on, layouts))
            fix = "Write that part with other operators, or keep it outside the exported model."
            with explained(f"{piece.describe()} cannot be compiled", fix):
                if key not in pairs:
                    pairs[key] = self._differentiate(piece, inputs, trace)
                pair = pairs[key]
                if pair.outputs == 0 and not pair.written:
                    continue
                fakes = [node.meta["val"] for node in _compat.outputs_of(pair.forward.graph)]
                graph = self._add_graph(pair, trace.sizes)
            for index, node in enumerate(piece.inputs):
                if node in trace.state_at:
                    entry = entries[trace.state_at[node]]
                    entry.users.add(piece.block)
                    if index in pair.written:
                        entry.kind = "buffer"  # A checkpoint must hold it.
            for index, node in enumerate(piece.results()):
                values[node] = Value(
                    ["result", results], fakes[index], index in pair.differentiable
                )
                results += 1
            calls.append(
                {"graph": graph, "block": piece.block, "inputs": [v.source for v in inputs]}
            )

        # This mode may use code that was compiled under an earlier mode's assumptions.
        self.conditions |= trace.sizes.conditions(_compat.assumptions_of(trace.fake_mode))
        conditions = {**self.conditions, **conditions}
        return {
            "conditions": [{"text": text, "holds": holds} for text, holds in conditions.items()],
            "calls": calls,
            "output_names": list(trace.outputs),
            "outputs": [values[node].source for node in trace.outputs.values()],
        }

    def _differentiate(self, piece: Piece, inputs: list[Value], trace: Trace) -> GraphPair:
        matrices = [i for i, v in enumerate(inputs) if v.source[0] == "state" and v.fake.dim() > 1]
        return differentiate(piece, [(v.fake, v.requires_grad) for v in inputs], matrices, trace)

    def _add_graph(self, pair: GraphPair, sizes: Sizes) -> int:
        graph: Json = {
            "forward": self._add_code(pair.forward, sizes),
            "backward": self._add_code(pair.backward, sizes) if pair.backward else None,
            "outputs": pair.outputs,
            "written": pair.written,
            "saved": pair.saved,
            "differentiable": pair.differentiable,
            "gradients": pair.gradients,
        }
        if graph not in self.graphs:
            self.graphs.append(graph)
        return self.graphs.index(graph)

    def _add_code(self, module: fx.GraphModule, sizes: Sizes) -> Json:
        layouts = [sizes.layout(node.meta["val"]) for node in _compat.inputs_of(module.graph)]
        key = repr((fingerprint(module), layouts))
        if key not in self._code_numbers:
            self._code_numbers[key] = len(self.code)
            with tempfile.TemporaryDirectory() as folder:
                self.code.append(_compat.compile_graph(_compat.plain_copy(module), Path(folder)))
        return {"code": self._code_numbers[key], "inputs": layouts[1:]}
