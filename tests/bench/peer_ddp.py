"""The peer to beat: PyTorch's DistributedDataParallel on the four standard workloads.

    torchrun --standalone --nproc-per-node 2 peer_ddp.py WORKLOAD [--mode MODE] [--steps N]

Rank 0 prints one JSON line. `step_ms` is the median time of zero_grad, forward, backward and
optimizer step, with the first fifth of the steps left out as warm-up. `peak_mib` is the largest
resident size of any rank, or on GPUs its tensors' peak there.
`losses` are rank 0's at each step, and workloads.cpp must print the same values, to rounding.

Modes: `default` is what the tutorials show. `tuned` and `zero` are the peer at its best; run them
with MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184. `floor` is forward and backward alone,
with no exchange and no optimizer: the limit for any data-parallel step on these kernels.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F

Workload = tuple[nn.Module, tuple[int, ...], int]  # model, one rank's input shape, default steps


class Block(nn.Module):
    """A pre-norm causal transformer block."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        x = x + self.down(F.gelu(self.up(self.norm2(x))))
        return x


def mlp() -> Workload:
    """Bound by per-step overhead and latency."""
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers), (64, 784), 500


def conv() -> Workload:
    """Bound by compute."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers), (64, 1, 28, 28), 40


def wide() -> Workload:
    """Bound by gradient exchange and the optimizer: 25 million parameters."""
    layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(2048, 10)), (32, 2048), 15


def transformer() -> Workload:
    """Many small parameter tensors."""
    blocks = [Block(256, 4) for _ in range(6)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 256, 10)), (4, 32, 256), 30


WORKLOADS = {make.__name__: make for make in (mlp, conv, wide, transformer)}
LEARNING_RATE = 1e-5  # Low, so that the last loss is far from zero and worth comparing.


def make_optimizer(model: nn.Module, mode: str, lr: float) -> torch.optim.Optimizer:
    if mode == "zero":
        return ZeroRedundancyOptimizer(
            model.parameters(),
            torch.optim.AdamW,
            parameters_as_bucket_view=True,
            lr=lr,
            fused=True,
        )
    return torch.optim.AdamW(model.parameters(), lr=lr, fused=mode == "tuned" or None)


def peak_mib() -> float:
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--mode", choices=["default", "tuned", "zero", "floor"], default="default")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float, default=LEARNING_RATE)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(0)
    model, shape, steps = WORKLOADS[args.workload]()
    model.to(device)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(shape).to(device)
    y = torch.randint(10, shape[:1]).to(device)
    if args.mode != "floor":
        views = args.mode != "default"
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
    optimizer = make_optimizer(model, args.mode, args.lr)

    seconds = []
    losses = []
    dist.barrier()
    for _ in range(args.steps or steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if args.mode != "floor":
            optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())

    peak = torch.tensor(torch.cuda.max_memory_allocated() / 2**20 if on_gpu else peak_mib()).to(
        device
    )
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        step_ms = round(1e3 * statistics.median(seconds[len(seconds) // 5 :]), 3)
        print(json.dumps({"step_ms": step_ms, "peak_mib": peak.item(), "losses": losses}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
