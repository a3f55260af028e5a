"""A model's parameters, buffers and constants, and which block each belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from ddplaunch._errors import ExportError


@dataclass
class Entry:
    tensor: Tensor
    kind: Literal["parameter", "buffer", "constant"]
    names: list[str] = field(default_factory=list)  # A tied weight has several.
    users: set[str] = field(default_factory=set)  # The blocks that read it, and "" for the rest.

    def describe(self) -> str:
        return f"{self.kind} '{self.names[0]}'"


class State:
    """Each tensor once, in the order of named_parameters() and named_buffers()."""

    def __init__(self, model: nn.Module) -> None:
        self.entries: list[Entry] = []
        self._indices: dict[int, int] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.add(name, parameter, "parameter")
        # The state of the C++ module has the keys of state_dict(), so that weight files fit both.
        persistent = model.state_dict(keep_vars=True).keys()
        for name, buffer in model.named_buffers(remove_duplicate=False):
            self.add(name, buffer, "buffer" if name in persistent else "constant")
        self._require_own_memory()

    def add(
        self, name: str, tensor: Tensor, kind: Literal["parameter", "buffer", "constant"]
    ) -> int:
        index = self._indices.setdefault(id(tensor), len(self.entries))
        if index == len(self.entries):
            self.entries.append(Entry(tensor, kind))
        if name not in self.entries[index].names:
            self.entries[index].names.append(name)
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ExportError(f"{kind} '{name}' has no values yet. Initialize the model first.")
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise ExportError(
                f"{kind} '{name}' is a {type(tensor).__name__} with layout {tensor.layout}. Only "
                "plain, dense tensors can be exported: export before you shard or quantize."
            )
        return index

    def _require_own_memory(self) -> None:
        first_at: dict[int, Entry] = {}
        for entry in self.entries:
            if entry.kind != "parameter" or entry.tensor.numel() == 0:
                continue
            if (first := first_at.setdefault(entry.tensor.data_ptr(), entry)) is not entry:
                raise ExportError(
                    f"{entry.describe()} shares its memory with {first.describe()}, and the file "
                    "would separate them. To tie them, give both modules the same Parameter."
                )


@contextmanager
def in_mode(model: nn.Module, mode: str) -> Iterator[None]:
    """A model that is training already keeps its submodules' modes, as for frozen BatchNorm."""
    flags = [(module, module.training) for module in model.modules()]
    if mode == "eval" or not model.training:
        model.train(mode == "train")
    try:
        yield
    finally:
        for module, flag in flags:
            module.training = flag
