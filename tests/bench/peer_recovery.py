"""Trains `transformer` until it is killed. Usage: peer_recovery.py ddp|torchft DIRECTORY

At first, and after each step, it prints "step", the steps so far, its rank and its process id.
"""

import itertools
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peer_models import transformer

SAVE_SECONDS = 60

torch.manual_seed(0)
workload = transformer(False)
optimizer = torch.optim.AdamW(workload.model.parameters(), lr=1e-4, fused=True)


def state() -> dict[str, Any]:
    return {"model": workload.model.state_dict(), "optimizer": optimizer.state_dict()}


def load(saved: dict[str, Any]) -> None:
    workload.model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def backward(model: torch.nn.Module) -> None:
    x, y = workload.draw_batch()
    torch.autograd.backward(torch.nn.functional.cross_entropy(model(x), y))


def report(step: int, rank: object) -> None:
    sys.stdout.write(f"step {step} {rank} {os.getpid()} 0 0\n")


def train_with_restarts(directory: Path) -> None:
    dist.init_process_group("gloo")
    path, done = directory / "state.pt", 0
    if path.exists():
        load(saved := torch.load(path))
        done = saved["step"]
    model = torch.nn.parallel.DistributedDataParallel(workload.model, gradient_as_bucket_view=True)
    report(done, dist.get_rank())
    for step in itertools.count(done + 1):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()
        # The directory's time outlasts a restart, as the time in our snapshots does.
        if dist.get_rank() == 0 and time.time() > directory.stat().st_mtime + SAVE_SECONDS:
            torch.save(state() | {"step": step}, directory / "new.pt")
            (directory / "new.pt").rename(path)
        report(step, dist.get_rank())


def train_with_torchft() -> None:
    """Each rank is a replica group. One that trains alone makes half a step."""
    import torchft  # type: ignore[import-untyped]

    replica, timeout = os.environ["REPLICA"], timedelta(seconds=5)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timeout),
        load_state_dict=load,
        state_dict=state,
        min_replica_size=1,
        replica_id=f"replica_{replica}",
        timeout=timeout,
    )
    model = torchft.DistributedDataParallel(manager, workload.model)
    managed = torchft.Optimizer(manager, optimizer)
    while True:
        managed.zero_grad()
        backward(model)
        managed.step()
        report(manager.batches_committed() // 2, replica)


if sys.argv[1] == "ddp":
    train_with_restarts(Path(sys.argv[2]))
else:
    train_with_torchft()
