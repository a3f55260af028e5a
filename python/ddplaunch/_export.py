"""ddplaunch.export."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from ddplaunch import _compat, _file
from ddplaunch._checks import check_trace, require_exportable_modules, require_no_python_state
from ddplaunch._errors import ExportError
from ddplaunch._program import Program
from ddplaunch._signature import DynamicDims, Signature
from ddplaunch._sizes import Expression
from ddplaunch._state import State, in_mode
from ddplaunch._trace import Subject, Trace

Mode = Literal["train", "eval"]
BlockClasses = type[nn.Module] | Sequence[type[nn.Module]]


def find_blocks(model: nn.Module, wish: BlockClasses) -> dict[str, str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    first_paths: dict[int, str] = {}
    blocks: dict[str, str] = {}
    for kind in wish if isinstance(wish, list | tuple) else [wish]:
        found = {p: m for p, m in modules.items() if isinstance(kind, type) and isinstance(m, kind)}
        if not found:
            classes = sorted({type(module).__name__ for module in modules.values()})
            raise ExportError(
                f"blocks names {kind!r}, but no submodule has that class. Give the class itself, "
                f"one of: {', '.join(classes)}."
            )
        blocks |= {path: first_paths.setdefault(id(module), path) for path, module in found.items()}
    return blocks


def find_device(state: State, signature: Signature) -> torch.device:
    places = {entry.tensor.device: entry.describe() for entry in state.entries}
    places |= {tensor.device: f"input '{name}'" for name, tensor in signature.inputs.items()}
    if len(places) > 1 or next(iter(places)).type not in ("cpu", "cuda"):
        raise ExportError(
            f"{' and '.join(f'{what} is on {device}' for device, what in places.items())}. Put the "
            "model and the example on the CPU or on one GPU, of the kind that you will train on."
        )
    return next(iter(places))


def export(
    model: nn.Module,
    example_inputs: Tensor | Sequence[object] | Mapping[str, object],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, object] | None = None,
    dynamic_dims: DynamicDims = (0,),
    outputs: Sequence[str] | None = None,
    blocks: BlockClasses = (),
    autocast: torch.dtype | None = None,
    modes: Sequence[Mode] = ("train", "eval"),
    check: bool = True,
) -> None:
    """Compiles the model's forward and backward, and writes them to `path` with its weights.

    In C++, ddplaunch::CompiledModule loads the file. The code is for the device that the model is
    on, and for this version of PyTorch. The model itself does not change.

    Args:
        model: Its parameters that need no gradient stay frozen in C++.
        example_inputs: The arguments of one call: a tensor, a tuple, or a mapping of keyword
            arguments. Their tensors become the inputs, in this order. All else is a constant.
            An input gets a gradient only if its example requires one.
        path: The file to write. Its usual suffix is .ddpm.
        kwargs: More keyword arguments of that call.
        dynamic_dims: The dimensions whose size may vary, of all inputs or by an input's name.
        outputs: The names of the outputs to keep, as in ["loss"]. The default is all.
        blocks: The class of the repeated blocks, or several. Equal blocks are compiled once, and
            each can be sharded and recomputed. Their gradients are exchanged during backward.
        autocast: torch.bfloat16 or torch.float16, to compile the casts of torch.autocast in.
        modes: The modes to compile. Leaving one out can halve the time that this takes.
        check: Whether to run the model beside its trace, and refuse a trace that differs.

    Raises:
        ExportError: It names the part of the model that cannot be exported.
    """
    if not isinstance(model, nn.Module):
        raise ExportError(f"the model is a {type(model).__name__}. Give a torch.nn.Module.")
    modes = [modes] if isinstance(modes, str) else modes  # type: ignore[list-item]
    if not modes or set(modes) - {"train", "eval"}:
        raise ExportError(f"modes is {modes!r}. Give 'train', 'eval' or both.")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ExportError(f"autocast is {autocast!r}. Give torch.bfloat16 or torch.float16.")
    destination = Path(path).expanduser()
    destination.parent.mkdir(parents=True, exist_ok=True)
    if destination.is_dir() or not os.access(destination.parent, os.W_OK):
        raise ExportError(f"cannot write the file {destination}. Give another path.")
    if isinstance(example_inputs, Mapping):
        args, kwargs = [], {**example_inputs, **(kwargs or {})}
    else:
        args = (
            list(example_inputs) if isinstance(example_inputs, list | tuple) else [example_inputs]
        )
    dynamic_dims = [dynamic_dims] if isinstance(dynamic_dims, int) else dynamic_dims
    outputs = [outputs] if isinstance(outputs, str) else outputs

    with torch.inference_mode(False), torch.enable_grad():
        require_exportable_modules(model)
        signature = Signature(model, args, kwargs or {}, dynamic_dims, outputs)
        state = State(model)
        device = find_device(state, signature)
        subject = Subject(model, signature, state, find_blocks(model, blocks), device, autocast)
        # Tracing is quick, so all refusals come before the first compilation.
        traces: dict[str, tuple[Trace, dict[str, Expression]]] = {}
        for mode in dict.fromkeys(modes):
            with in_mode(model, mode):
                if check:
                    require_no_python_state(subject)
                trace = Trace(subject)
                traces[mode] = trace, check_trace(trace, mode) if check else {}
        program = Program()
        with _compat.for_processors(_file.processor_level()):
            described = {name: program.add_mode(*traced) for name, traced in traces.items()}
    _file.write(_file.records_of(subject, program, described), destination)
