"""Turns a model's arguments and results into lists of named tensors, as C++ sees them."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ddplaunch._errors import ExportError

DynamicDims = Sequence[int] | Mapping[str, Sequence[int]]
Plain = bool | int | float | str | None


def map_leaves(value: object, name: str, change: Callable[[str, object], object]) -> object:
    """Copies nested containers. A leaf's name is its path, as in "batch.mask" or "states.0"."""

    def part(key: object, item: object) -> object:
        return map_leaves(item, f"{name}.{key}" if name else str(key), change)

    if isinstance(value, Mapping):
        return {key: part(key, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        named_tuple: Callable[..., object] = type(value)
        return named_tuple(*map(part, value._fields, value))
    if isinstance(value, tuple | list):
        return type(value)([part(index, item) for index, item in enumerate(value)])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{key: part(key, getattr(value, key)) for key in fields})
    return change(name, value)


def leaves_of(value: object) -> dict[str, object]:
    found: dict[str, object] = {}
    map_leaves(value, "", found.setdefault)
    return found


def name_arguments(model: nn.Module, count: int) -> list[str]:
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in positional]
    return [names[index] if index < len(names) else f"args.{index}" for index in range(count)]


def choose_dynamic_dims(inputs: Mapping[str, Tensor], wish: DynamicDims) -> list[tuple[str, int]]:
    if not isinstance(wish, Mapping):
        wish = {name: [d for d in wish if -t.dim() <= d < t.dim()] for name, t in inputs.items()}
    for name, dims in wish.items():
        if name not in inputs:
            raise ExportError(f"dynamic_dims names '{name}', but the inputs are {list(inputs)}.")
        if any(not -inputs[name].dim() <= dim < inputs[name].dim() for dim in dims):
            raise ExportError(
                f"dynamic_dims gives '{name}' the dimensions {list(dims)}, but its example has the "
                f"shape {list(inputs[name].shape)}."
            )
    return [
        (name, dim)
        for name, tensor in inputs.items()
        for dim in sorted({dim % tensor.dim() for dim in wish.get(name, ())})
    ]


class Signature:
    """The example of a call. Its tensors are the inputs, and all else in it is a constant."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        dynamic_dims: DynamicDims,
        outputs: Sequence[str] | None,
    ) -> None:
        self.positional = name_arguments(model, len(args))
        if twice := kwargs.keys() & self.positional:
            raise ExportError(f"{sorted(twice)} are given by position and by name. Give them once.")
        self.arguments = {**dict(zip(self.positional, args, strict=True)), **kwargs}
        self.chosen_outputs = outputs
        leaves = leaves_of(self.arguments)
        self.inputs = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}
        for name, leaf in leaves.items():
            if hasattr(leaf, "__array__") and not isinstance(leaf, Tensor | Plain):
                raise ExportError(f"input '{name}' is a {type(leaf).__name__}. Make it a tensor.")
        if not self.inputs:
            raise ExportError("example_inputs has no tensor. Give the arguments of one call.")
        for name, tensor in self.inputs.items():
            if tensor.numel() == 0:
                raise ExportError(f"the example of input '{name}' is empty. Give a real batch.")
        self.dynamic = choose_dynamic_dims(self.inputs, dynamic_dims)
        self._widen_single_samples()
        # PyTorch would take one tensor that is given twice, as ids and as labels, for one input.
        self.inputs = {
            name: tensor.detach().clone().requires_grad_(tensor.requires_grad)
            for name, tensor in self.inputs.items()
        }

    def _widen_single_samples(self) -> None:
        """PyTorch takes a size of 1 for a constant. Beside larger sizes it is one: a broadcast."""
        larger = {dim for name, dim in self.dynamic if self.inputs[name].size(dim) > 1}
        for name, dim in list(self.dynamic):
            tensor = self.inputs[name]
            if tensor.size(dim) == 1 and dim in larger:
                self.dynamic.remove((name, dim))
            elif tensor.size(dim) == 1:
                self.inputs[name] = torch.cat([tensor, tensor], dim)

    def call(self, model: Callable[..., object], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        named = dict(zip(self.inputs, inputs, strict=True))
        kwargs = {key: map_leaves(value, key, named.get) for key, value in self.arguments.items()}
        return self._name_outputs(model(*[kwargs.pop(key) for key in self.positional], **kwargs))

    def _name_outputs(self, result: object) -> dict[str, Tensor]:
        leaves = leaves_of({"output": result} if isinstance(result, Tensor) else result)
        leaves = {name: leaf for name, leaf in leaves.items() if leaf is not None}
        outputs = {}
        for name in leaves if self.chosen_outputs is None else self.chosen_outputs:
            if name not in leaves:
                raise ExportError(f"outputs names '{name}', but the model returns {list(leaves)}.")
            if not isinstance(leaf := leaves[name], Tensor):
                raise ExportError(
                    f"output '{name}' is a {type(leaf).__name__}, and only tensors reach C++. Name "
                    "the tensors in outputs=, or give a Hugging Face model use_cache=False."
                )
            outputs[name] = leaf
        if not outputs:
            raise ExportError("the model returns no tensor. Return its result or its loss.")
        return outputs
