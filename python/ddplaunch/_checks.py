"""Finds what a trace would silently lose, by running it beside the model itself."""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ddplaunch import _compat
from ddplaunch._errors import ExportError, explained
from ddplaunch._sizes import Expression
from ddplaunch._trace import Subject, Trace

Observed = dict[str, Tensor | None]
Forward = Callable[[list[Tensor], Sequence[Tensor]], dict[str, Tensor]]


def require_exportable_modules(model: nn.Module) -> None:
    for path, module in model.named_modules():
        what = f"module '{path}' ({type(module).__name__})"
        if isinstance(module, nn.SyncBatchNorm | nn.parallel.DistributedDataParallel):
            raise ExportError(
                f"{what} communicates, which compiled code cannot. Use the plain one."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise ExportError(f"{what} has a sparse gradient. Give it sparse=False.")
    for name, parameter in model.named_parameters():
        if _compat.has_hooks(parameter):
            raise ExportError(f"parameter '{name}' has a hook. Register that in C++ instead.")


def require_no_custom_function(outputs: Mapping[str, Tensor]) -> None:
    unvisited = [output.grad_fn for output in outputs.values()]
    seen = set()
    while unvisited:
        node = unvisited.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, BackwardCFunction):
            raise ExportError(
                f"the model uses {node.name().removesuffix('Backward')}, a torch.autograd.Function "
                "whose backward a trace loses. Write it with operators and detach(). For gradient "
                "checkpointing, turn it off here and set recompute in C++."
            )
        unvisited += [earlier for earlier, _ in node.next_functions]


def python_state(model: nn.Module) -> dict[str, object]:
    state: dict[str, object] = {"the state of Python's random module": random.getstate()}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, int | float):
                state[f"attribute '{f'{path}.{name}'.lstrip('.')}'"] = repr(value)
    return state


class WithoutAttentionDropout(TorchFunctionMode):
    """In a trace, the model may choose another attention kernel, with other random numbers."""

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "").startswith("scaled_dot_product_attention"):
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = {**(kwargs or {}), "dropout_p": 0.0}
        return func(*args, **(kwargs or {}))


@contextmanager
def without_attention_dropout() -> Iterator[None]:
    attention = F.scaled_dot_product_attention

    # A mode does not see the calls inside another function of PyTorch, as MultiheadAttention's.
    def in_mode(*args: Any, **kwargs: Any) -> Tensor:
        with WithoutAttentionDropout():
            return attention(*args, **kwargs)

    with WithoutAttentionDropout(), mock.patch.object(F, "scaled_dot_product_attention", in_mode):
        yield


@contextmanager
def own_random_numbers(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield


def run_model(subject: Subject, state: list[Tensor], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Afterwards `state` has the buffers, also those that the model has replaced."""
    buffers = dict(subject.model.named_buffers())
    names = [entry.names[0] for entry in subject.state.entries]
    named = {name: tensor for name, tensor in zip(names, state, strict=True) if name in buffers}

    def call(*args: object, **kwargs: object) -> object:
        return torch.func.functional_call(subject.model, named, args, kwargs)

    outputs = subject.signature.call(call, inputs)
    require_no_custom_function(outputs)
    state[:] = [named.get(name, tensor) for name, tensor in zip(names, state, strict=True)]
    return outputs


def observe(subject: Subject, forward: Forward, examples: Sequence[Tensor]) -> Observed:
    """The outputs, buffers and gradients of one call. The model stays as it is."""
    entries = subject.state.entries
    state = [e.tensor if e.kind == "parameter" else e.tensor.detach().clone() for e in entries]
    leaves = {e.describe(): e.tensor for e in entries if e.kind == "parameter"}
    leaves |= {f"input '{n}'": t for n, t in zip(subject.signature.inputs, examples, strict=True)}
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    with own_random_numbers(subject.device), subject.casts(), without_attention_dropout():
        outputs = forward(state, [example.clone() for example in examples])
    observed: Observed = {f"output '{name}'": output.detach() for name, output in outputs.items()}
    for entry, tensor in zip(entries, state, strict=True):
        if entry.kind != "parameter":
            if tensor.requires_grad:
                raise ExportError(f"{entry.describe()} gets a value with a gradient. Detach that.")
            observed[entry.describe()] = tensor
    roots = [output for output in outputs.values() if output.requires_grad]
    if roots and leaves:
        with own_random_numbers(subject.device):
            tangents = [torch.randn_like(r, memory_format=torch.contiguous_format) for r in roots]
        found = torch.autograd.grad(roots, list(leaves.values()), tangents, allow_unused=True)
        observed |= {f"the gradient of {name}": t for name, t in zip(leaves, found, strict=True)}
    return observed


def first_difference(expected: Observed, got: Observed, subject: Subject) -> str | None:
    def size(tensor: Tensor | None) -> float:
        return (
            0 if tensor is None else float(torch.linalg.norm(tensor.flatten().nan_to_num() + 0.0))
        )

    dtypes = {subject.autocast, *(entry.tensor.dtype for entry in subject.state.entries)}
    tolerance = 1e-1 if dtypes & {torch.bfloat16, torch.float16} else 1e-2
    # Some gradients are only rounding, such as that of a bias before BatchNorm.
    noise = 1e-2 * max((size(t) for name, t in expected.items() if "gradient" in name), default=0)
    for name, want in expected.items():
        have = got.get(name)
        if want is None or have is None:
            gap = size(want) + size(have)
        elif want.numel() != have.numel():
            return name
        else:
            gap = size(want.flatten().nan_to_num() * 1 - have.flatten().nan_to_num() * 1)
        if gap > tolerance * (size(want) + (noise if "gradient" in name else 0)):
            return name
    return None


def require_no_python_state(subject: Subject) -> None:
    examples = list(subject.signature.inputs.values())
    for attempt in range(2):  # The first call may fill a cache.
        before = python_state(subject.model)
        with explained(
            "the model fails on the example", "Give the arguments of a call that works."
        ):
            observe(subject, partial(run_model, subject), examples)
        changed = [
            key for key, now in python_state(subject.model).items() if before.get(key) != now
        ]
        if not changed:
            return
        if attempt > 0:
            raise ExportError(
                f"each call of the model changes {changed[0]}, which a trace takes for a constant. "
                "Keep counters in buffers, and draw random numbers with torch."
            )


def compare(trace: Trace, examples: Sequence[Tensor]) -> str | None:
    subject = trace.subject
    expected = observe(subject, partial(run_model, subject), examples)
    return first_difference(expected, observe(subject, trace.run, examples), subject)


def examples_of_size_one(trace: Trace) -> Iterator[tuple[list[int], list[Tensor]]]:
    """For each dynamic size, its numbers and the example. Equal dimensions shrink together."""
    signature, sizes = trace.subject.signature, trace.sizes
    places = {
        symbol: (dim, signature.inputs[name].size(dim))
        for symbol, number in sizes.number_of.items()
        for name, dim in [signature.dynamic[number]]
    }
    for place in dict.fromkeys(places.values()):
        chosen = {symbol: 1 if at == place else at[1] for symbol, at in places.items()}
        inputs = dict(signature.inputs)
        for (name, dim), value in zip(signature.dynamic, sizes.values, strict=True):
            size = int(_compat.expression_of(value).xreplace(chosen))
            inputs[name] = inputs[name].narrow(dim, 0, max(0, size))
        yield [sizes.number_of[s] for s in places if places[s] == place], list(inputs.values())


def check_trace(trace: Trace, mode: str) -> dict[str, Expression]:
    """Raises if the trace differs from the model. Returns conditions for what differs at size 1."""
    signature = trace.subject.signature
    if different := compare(trace, list(signature.inputs.values())):
        raise ExportError(
            f"in {mode} mode, {different} differs between the model and its trace. Look for hooks "
            "on tensors, for NumPy, and for code that acts in another way while it is traced."
        )
    # A trace assumes that each dynamic size is at least 2, and never records that.
    conditions: dict[str, Expression] = {}
    for numbers, inputs in examples_of_size_one(trace):
        try:
            reason = compare(trace, inputs)
            reason = reason and f"{reason} then differs from the model's"
        except Exception as error:
            reason = str(error).partition("\n")[0]
        if reason:
            names = {trace.sizes.name(number): number for number in numbers}
            warnings.warn(
                f"In {mode} mode, {next(iter(names))} cannot be 1: {reason}", stacklevel=3
            )
            conditions |= {f"{name} >= 2": ["ge", ["size", n], 2] for name, n in names.items()}
    return conditions
