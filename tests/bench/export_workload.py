"""Exports a workload's model with its loss, as peer_ddp.py gives it to torch.compile."""

import argparse

import ddplaunch
import torch
from peer_ddp import WithLoss
from peer_models import WORKLOADS, Block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("path")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--float32", action="store_true", help="no autocast in any workload")
    args = parser.parse_args()

    torch.manual_seed(0)
    workload = WORKLOADS[args.workload](args.device == "cuda")
    model = WithLoss(workload.model).to(args.device)
    x, y = (tensor.to(args.device) for tensor in workload.draw_batch())
    if workload.mixed_precision and x.dim() == 4:
        for tensor in (x, *model.parameters()):
            if tensor.dim() == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
    ddplaunch.export(
        model,
        (x, y),
        args.path,
        blocks=[Block] if any(isinstance(module, Block) for module in model.modules()) else [],
        autocast=torch.bfloat16 if workload.mixed_precision and not args.float32 else None,
        modes=["train"],
    )


if __name__ == "__main__":
    main()
