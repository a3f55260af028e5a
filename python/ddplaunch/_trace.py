"""Traces a model in one mode, and holds the result as a list of pieces."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from ddplaunch import _compat
from ddplaunch._errors import ExportError, explained
from ddplaunch._pieces import Piece, cut
from ddplaunch._signature import Signature
from ddplaunch._sizes import Sizes
from ddplaunch._state import State


@dataclass(frozen=True)
class Subject:
    """What is being exported."""

    model: nn.Module
    signature: Signature
    state: State
    blocks: Mapping[str, str]  # From each path of a block to its first path.
    device: torch.device
    autocast: torch.dtype | None

    def casts(self) -> AbstractContextManager[object]:
        enabled = self.autocast is not None
        return torch.autocast(self.device.type, self.autocast, enabled, cache_enabled=False)


class FlatModel(nn.Module):
    def __init__(self, subject: Subject, on_outputs: Callable[[Iterable[str]], None]) -> None:
        super().__init__()
        self.model = subject.model
        self.signature = subject.signature
        self.on_outputs = on_outputs

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        buffers = dict(self.model.named_buffers())
        outputs = self.signature.call(self.model, inputs)
        # torch.export loses an assignment to a submodule's buffer.
        for name, buffer in self.model.named_buffers():
            if buffers.get(name, buffer) is not buffer:
                buffers[name].copy_(buffer.detach())
        self.on_outputs(outputs)
        return list(outputs.values())


def size_carrier(sizes: Sequence[int], device: torch.device) -> Tensor:
    return torch.empty_strided((0, *sizes), (1,) * (len(sizes) + 1), device=device)


class Trace:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        signature = subject.signature
        output_names: list[str] = []
        flat = FlatModel(subject, output_names.extend)
        dynamic = [
            {dim: torch.export.Dim.AUTO for owner, dim in signature.dynamic if owner == name}
            for name in signature.inputs
        ]
        fix = "torch.export must be able to trace it: no Python branch may read a tensor's values."
        with explained("the model cannot be traced", fix), subject.casts():
            examples = list(signature.inputs.values())
            program = torch.export.export(flat, (examples,), dynamic_shapes=[dynamic], strict=False)
        graph = program.graph
        self.state_at: dict[fx.Node, int] = {}
        self.inputs: list[fx.Node] = []
        self._sort_placeholders(program)
        self.outputs: dict[str, fx.Node] = dict(
            zip(output_names, _compat.outputs_of(graph), strict=True)
        )
        self.fake_mode = self.inputs[0].meta["val"].fake_mode
        fakes = dict(zip(signature.inputs, (node.meta["val"] for node in self.inputs), strict=True))
        self.sizes = Sizes(signature.dynamic, [fakes[n].size(d) for n, d in signature.dynamic])
        blocks = {f"model.{path}": name for path, name in subject.blocks.items()}
        self.pieces = cut(program.graph_module, blocks, self.sizes)
        needed = set(self.outputs.values())
        for piece in reversed(self.pieces):
            with explained(f"{piece.describe()} cannot be traced", fix):
                self._find_changed_inputs(piece, needed)
            needed.update(piece.inputs)

    def _sort_placeholders(self, program: torch.export.ExportedProgram) -> None:
        model, state = self.subject.model, self.subject.state
        first_of: dict[int, fx.Node] = {}
        nodes = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
            name = str(spec.target).removeprefix("model.")
            if spec.kind == InputKind.USER_INPUT:
                self.inputs.append(node)
                continue
            if spec.kind == InputKind.PARAMETER:
                tensor: object = model.get_parameter(name)
            elif spec.kind == InputKind.BUFFER:
                tensor = model.get_buffer(name)
            else:
                tensor = program.constants.get(str(spec.target))
            if not isinstance(tensor, Tensor):
                raise ExportError(f"the model uses '{name}', an object that only Python has.")
            index = state.add(name, tensor, "constant")
            node.replace_all_uses_with(first_of.setdefault(index, node))  # For a tied weight.
            self.state_at[node] = index

    def _find_changed_inputs(self, piece: Piece, needed_later: set[fx.Node]) -> None:
        with _compat.on_fakes(self.fake_mode), torch.no_grad(), self.subject.casts():
            fakes = [_compat.fake_like(node.meta["val"]) for node in piece.inputs]
            piece.graph(size_carrier(self.sizes.values, self.subject.device), *fakes)
        for index, (node, fake) in enumerate(zip(piece.inputs, fakes, strict=True)):
            if not _compat.was_changed(fake):
                continue
            if node not in self.state_at:
                piece.copied.append(index)
                piece.passed_on += [index] if node in needed_later else []
            elif (entry := self.subject.state.entries[self.state_at[node]]).kind == "parameter":
                raise ExportError(
                    f"the model's forward changes {entry.describe()}, as an Embedding's max_norm "
                    "does, so the ranks would drift apart. Change it after the optimizer's step."
                )

    def run(self, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Runs the pieces eagerly, on real tensors."""
        signature = self.subject.signature
        named = dict(zip(signature.inputs, inputs, strict=True))
        sizes = size_carrier([named[n].size(d) for n, d in signature.dynamic], self.subject.device)
        values = {node: state[index] for node, index in self.state_at.items()}
        values.update(zip(self.inputs, inputs, strict=True))
        for piece in self.pieces:
            results = piece.run(sizes, *(values[node] for node in piece.inputs))
            values.update(zip(piece.results(), results, strict=True))
        return {name: values[node] for name, node in self.outputs.items()}
