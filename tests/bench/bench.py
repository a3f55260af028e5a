"""Times ddplaunch beside torchrun, in alternating rounds, and prints the ratios."""

import argparse
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from checkpoints import measure_checkpoints
from contenders import WORKLOADS, Contenders, alternate
from exported import measure_exported
from launchers import measure_launchers
from loaders import measure_loader
from meshes import measure_meshes
from nodes import measure_nodes
from recovery import measure_failures, measure_peers_failures, measure_restarts
from scaling import measure_all_reduce, measure_busy_host, measure_crowding, measure_size
from steps import measure_steps
from watching import measure_watching

START_GOAL = 10.0


def measure_start(contenders: Contenders, rounds: int) -> None:
    arguments = ("mlp", "--steps", "1")
    results = alternate(
        {
            "ours": partial(contenders.ours, *arguments),
            "peer": partial(contenders.peer, *arguments),
        },
        rounds,
    )
    ours, peer = (statistics.median(r.wall_seconds for r in results[n]) for n in ("ours", "peer"))
    print(
        f"\nStart, one step and exit: {ours:.2f} s against {peer:.2f} s, {peer / ours:.1f}x. "
        f"Goal: {contenders.verdict(START_GOAL, peer / ours)}."
    )


def measure_check(contenders: Contenders, rounds: int) -> None:
    seconds = statistics.median(contenders.check() for _ in range(rounds))
    print(f"\nddplaunch check: {seconds:.2f} s. Goal, on two CPU ranks: under 3 s.")


def name_gpus() -> list[str]:
    """Asks CUDA in another process, so that this one holds no context."""
    code = "from torch.cuda import *\nfor gpu in range(device_count()): print(get_device_name(gpu))"
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()


MEASURES = {
    "exported": measure_exported,
    "all_reduce": measure_all_reduce,
    "crowding": measure_crowding,
    "busy": measure_busy_host,
    "size": measure_size,
    "start": measure_start,
    "loader": measure_loader,
    "check": measure_check,
    "watching": measure_watching,
    "checkpoints": measure_checkpoints,
    "launcher": measure_launchers,
    "nodes": measure_nodes,
    "meshes": measure_meshes,
    "restarts": measure_restarts,
    "failures": measure_failures,
    "peers_failures": measure_peers_failures,
}


def main() -> None:
    parts = [*WORKLOADS, *MEASURES]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all")
    parser.add_argument("--build-dir", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--nproc", type=int, help="default: 2, or 1 where there is one GPU")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    gpus = name_gpus() if args.device == "cuda" else []
    if args.device == "cuda" and not gpus:
        parser.error("PyTorch finds no GPU. Check nvidia-smi, or add --device cpu.")
    if args.nproc is None:
        args.nproc = min(2, len(gpus)) if gpus else 2
    if args.rounds < 1 or args.nproc < 1:
        parser.error("--rounds and --nproc must be at least 1")
    chosen = args.parts or parts
    contenders = Contenders(args.build_dir, args.nproc, args.device)

    print(f"{args.nproc} {args.device} ranks, medians of {args.rounds} rounds", file=sys.stderr)
    if workloads := [name for name in WORKLOADS if name in chosen]:
        measure_steps(contenders, workloads, args.rounds, gpus[0] if gpus else None)
    for name, measure in MEASURES.items():
        if name in chosen:
            measure(contenders, args.rounds)


if __name__ == "__main__":
    main()
