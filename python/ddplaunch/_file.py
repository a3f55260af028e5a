"""Writes a .ddpm file. docs/compiled-format.md describes it."""

import json
import os
import platform
import uuid
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ddplaunch._errors import ExportError
from ddplaunch._program import Json, Program
from ddplaunch._sizes import dtype_name
from ddplaunch._trace import Subject

FORMAT_VERSION = 1
LEVEL_OF_CAPABILITY = {"AVX512": "x86-64-v4", "AVX2": "x86-64-v3"}


def processor_level() -> str:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise ExportError(f"this is {platform.platform()}, but ddplaunch needs x86-64 Linux.")
    return LEVEL_OF_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), "x86-64")


def describe_target(device: torch.device) -> Json:
    gpu = (
        "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else ""
    )
    return {"device": device.type, "processor": processor_level(), "gpu": gpu}


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def on_host(tensor: Tensor) -> Tensor:
    """torch.save would write all of the memory that a view is a part of."""
    host = tensor.detach().cpu()
    return host if host.untyped_storage().nbytes() == host.nbytes else host.clone()


def records_of(subject: Subject, program: Program, modes: Mapping[str, Json]) -> dict[str, Tensor]:
    records: dict[str, Tensor] = {}
    state = []
    for index, entry in enumerate(subject.state.entries):
        names = [f"ddplaunch/constant/{index}"] if entry.kind == "constant" else entry.names
        tensor = on_host(entry.tensor)
        records |= dict.fromkeys(names, tensor)
        block = next(iter(entry.users)) if len(entry.users) == 1 else ""
        state.append(
            {
                "kind": entry.kind if entry.tensor.device == subject.device else "host_constant",
                "names": names,
                "strides": tensor.stride(),
                "requires_grad": entry.kind == "parameter" and entry.tensor.requires_grad,
                "block": block if entry.kind == "parameter" else "",
            }
        )
    signature = subject.signature
    inputs = [
        {
            "name": name,
            "dtype": dtype_name(example.dtype),
            "shape": [
                -1 if (name, d) in signature.dynamic else n for d, n in enumerate(example.shape)
            ],
            "requires_grad": example.requires_grad,
        }
        for name, example in signature.inputs.items()
    ]
    manifest = {
        "format_version": FORMAT_VERSION,
        "torch_version": ".".join(torch.__version__.split("+")[0].split(".")[:3]),
        "target": describe_target(subject.device),
        "class_name": type(subject.model).__name__,
        "autocast": dtype_name(subject.autocast) if subject.autocast else "",
        "state": state,
        "inputs": inputs,
        "graphs": program.graphs,
        "modes": modes,
    }
    records["ddplaunch/manifest"] = as_tensor(json.dumps(manifest).encode())
    for number, (library, operators) in enumerate(program.code):
        records[f"ddplaunch/library/{number}"] = as_tensor(library)
        if operators:
            records[f"ddplaunch/operators/{number}"] = as_tensor(operators)
    return records


def write(records: Mapping[str, Tensor], path: Path) -> None:
    """A failure leaves an earlier file as it was."""
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        with unfinished.open("wb") as file:
            torch.save(dict(records), file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
