"""The peer to beat: PyTorch's DistributedDataParallel and FSDP2 on the benchmark's workloads.

    torchrun --standalone --nproc-per-node 2 peer_ddp.py WORKLOAD [--mode MODE] [--steps N]

Rank 0 prints one JSON line, as workloads.cpp does:
  step_ms   The steps run in five groups, and the host waits for the device only between groups.
            The first group is the warm-up. This is the median of the others' mean step.
  items     The tokens or samples that all ranks take in one step.
  peak_mib  The largest resident size of any rank, or on GPUs its tensors' peak there.
  losses    Rank 0's at each step. workloads.cpp must print the same values, to rounding.

Modes:
  default          What the tutorials show.
  tuned            A fused optimizer and bucket views. The modes below have these too.
  zero             ZeroRedundancyOptimizer.
  fsdp2            fully_shard around each layer that workloads.cpp wraps in Sharded.
  hsdp             The same within each node, and replicas across the nodes.
  tp               Tensor parallelism over all ranks, for wide and transformer.
  compile          torch.compile of the model and the loss.
  reduce-overhead  The same with CUDA graphs.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from peer_models import WORKLOADS, Block, Bottleneck, Workload
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

MODES = ("default", "tuned", "zero", "fsdp2", "hsdp", "tp", "compile", "reduce-overhead")
LEARNING_RATE = 1e-5  # Low, so that the last loss is far from zero and worth comparing.
GROUPS_OF_STEPS = 5


class WithLoss(nn.Module):
    """Lets torch.compile fuse the loss with the last layer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x), y)


# Modules that only one mode needs are imported there, as the benchmark also times start-up.
def shard(
    root: nn.Module, workload: Workload, device: torch.device, casts: bool, mode: str
) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    ranks, in_node = dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    if mode == "hsdp":
        axes = ("replicate", "shard")
        mesh = init_device_mesh(device.type, (ranks // in_node, in_node), mesh_dim_names=axes)
    else:
        mesh = init_device_mesh(device.type, (ranks,))
    # BatchNorm needs its weights in the dtype of its statistics, so only GPT-2 gathers in 16 bits.
    dtype = torch.bfloat16 if casts and workload.reads_tokens else None
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    blocks = [module for module in root.modules() if isinstance(module, Block | Bottleneck)]
    dense = [module for module in workload.model.children() if isinstance(module, nn.Linear)]
    for module in [*blocks, *dense, root]:
        fully_shard(module, mesh=mesh, mp_policy=policy)


def divide_layers(model: nn.Module, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    ranks = dist.get_world_size()
    pairs: list[tuple[str, str]] = []
    for name, block in model.named_children():
        if not isinstance(block, Block):
            continue
        # Each rank's rows must be neighbours, and have its heads' queries, keys and values.
        for tensor in (block.qkv.weight, block.qkv.bias):
            tensor.data = tensor.data.unflatten(0, (3, ranks, -1)).transpose(0, 1).flatten(0, 2)
        block.heads //= ranks
        pairs += [(f"{name}.qkv", f"{name}.out"), (f"{name}.up", f"{name}.down")]
    dense = [name for name, layer in model.named_children() if isinstance(layer, nn.Linear)]
    pairs += zip(dense[::2], dense[1::2], strict=False)
    mesh = init_device_mesh(device.type, (ranks,))
    for column, row in pairs:
        parallelize_module(model, mesh, {column: ColwiseParallel(), row: RowwiseParallel()})


def require_vector_code() -> None:
    from torch._inductor.cpu_vec_isa import valid_vec_isa_list

    if not valid_vec_isa_list():
        raise RuntimeError(
            "torch.compile finds no vector instructions, so the peer would be unfairly slow. It "
            "needs a C++ compiler in CXX, and with conda-forge's torch libsleef in LD_PRELOAD."
        )


def make_optimizer(model: nn.Module, mode: str, lr: float) -> torch.optim.Optimizer:
    if mode == "tp":  # A fused step takes only DTensors, or none.
        kinds = dict.fromkeys(type(parameter) for parameter in model.parameters())
        groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
        return torch.optim.AdamW(groups, lr=lr, fused=True)
    if mode != "zero":
        return torch.optim.AdamW(model.parameters(), lr=lr, fused=mode != "default" or None)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    # A bucket view of a parameter would lose its channels-last layout.
    views = all(parameter.is_contiguous() for parameter in model.parameters())
    return ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=views, lr=lr, fused=True
    )


class Trainer:
    def __init__(self, workload: Workload, args: argparse.Namespace, device: torch.device) -> None:
        mode = args.mode
        self.workload, self.mode, self.device = workload, mode, device
        self.casts = workload.mixed_precision and not args.float32
        torch.manual_seed(1 if mode == "tp" else 1 + dist.get_rank())
        drawn = [workload.draw_batch() for _ in range(workload.micro_batches)]
        self.batches = [(self.place(x), y.to(device)) for x, y in drawn]
        self.model: nn.Module = WithLoss(workload.model).to(device)
        if mode in ("fsdp2", "hsdp"):  # They take only contiguous parameters.
            shard(self.model, workload, device, self.casts, mode)
        elif mode == "tp":
            divide_layers(workload.model, device)
        else:
            for parameter in self.model.parameters():
                parameter.data = self.place(parameter.data)
            views = mode != "default"
            self.model = DistributedDataParallel(self.model, gradient_as_bucket_view=views)
        self.parameters = list(self.model.parameters())
        self.optimizer = make_optimizer(self.model, mode, args.lr)
        self.forward: Callable[[Tensor, Tensor], Tensor] = self.model
        if mode in ("compile", "reduce-overhead"):
            if device.type == "cpu":
                require_vector_code()
            self.forward = torch.compile(self.model, mode=None if mode == "compile" else mode)
        # A CUDA graph's next replay overwrites its outputs, so .grad must not be one of them.
        self.keeps_gradients = mode == "reduce-overhead" and workload.micro_batches > 1
        if self.keeps_gradients:
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter)

    def place(self, tensor: Tensor) -> Tensor:
        if self.workload.mixed_precision and tensor.dim() == 4:
            return tensor.to(self.device, memory_format=torch.channels_last)
        return tensor.to(self.device)

    def backward(self, x: Tensor, y: Tensor, sync: bool) -> Tensor:
        if self.mode == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        # FSDP2 reduces each micro-batch, as Sharded does: otherwise it holds whole gradients.
        model = self.model
        skips = isinstance(model, DistributedDataParallel) and not sync
        with model.no_sync() if skips else nullcontext():  # type: ignore[operator]
            with torch.autocast(self.device.type, torch.bfloat16) if self.casts else nullcontext():
                loss = self.forward(x, y)
            (loss / len(self.batches) if len(self.batches) > 1 else loss).backward()
        return loss.detach().clone() if self.mode == "reduce-overhead" else loss.detach()

    def step(self) -> Tensor:
        """Returns the last micro-batch's loss, without waiting for it."""
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        for number, (x, y) in enumerate(self.batches, start=1):
            loss = self.backward(x, y, sync=number == len(self.batches))
        if self.workload.mixed_precision:
            nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimizer.step()
        return loss


def time_steps(trainer: Trainer, steps: int) -> tuple[float, list[float]]:
    groups = min(steps, GROUPS_OF_STEPS)
    seconds = []
    losses: list[float] = []
    for group in range(1, groups + 1):
        count = steps * group // groups - len(losses)
        start = time.perf_counter()
        on_device = [trainer.step() for _ in range(count)]
        if trainer.device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / count)
        losses += [loss.item() for loss in on_device]
    return 1e3 * statistics.median(seconds[len(seconds) // GROUPS_OF_STEPS :]), losses


def peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--mode", choices=MODES, default="default")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float, default=LEARNING_RATE)
    parser.add_argument("--full-size", action="store_true", help="the default on GPUs")
    parser.add_argument("--batch", type=int, help="samples in one rank's micro-batch")
    parser.add_argument("--float32", action="store_true", help="no autocast in any workload")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(0)
    workload = WORKLOADS[args.workload](args.full_size or on_gpu)
    if args.batch:
        workload = replace(workload, input_shape=(args.batch, *workload.input_shape[1:]))
    torch.backends.cudnn.benchmark = workload.mixed_precision
    trainer = Trainer(workload, args, device)
    dist.barrier()
    step_ms, losses = time_steps(trainer, args.steps or workload.steps)

    peak = torch.tensor(peak_mib(device), device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        data_ranks = 1 if args.mode == "tp" else dist.get_world_size()
        items = data_ranks * sum(y.numel() for _, y in trainer.batches)
        figures = {"step_ms": step_ms, "items": items, "peak_mib": peak.item(), "losses": losses}
        print(json.dumps(figures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
