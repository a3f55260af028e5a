"""Times ddplaunch beside torchrun, in alternating rounds, and prints the ratios."""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from checkpoints import measure_checkpoints
from contenders import WORKLOADS, Contenders, Result, alternate, print_row, require_same_losses
from launchers import measure_launchers
from nodes import measure_nodes

PEER_MODES = ("default", "tuned", "zero")
# How many times as fast as the peer's best mode ddplaunch is meant to be, at two CPU ranks.
GOALS = {"mlp": 1.8, "wide": 1.1, "transformer": 1.1, "conv": 1.0, "start": 10.0}


def verdict(name: str, ratio: float, contenders: Contenders) -> str:
    if (contenders.ranks, contenders.device) != (2, "cpu"):
        return "none"
    return f"{GOALS[name]}x {'met' if ratio >= GOALS[name] else 'MISSED'}"


def measure_step(contenders: Contenders, workload: str, rounds: int) -> None:
    runs: dict[str, Callable[[], Result]] = {"ours": partial(contenders.ours, workload)}
    runs |= {mode: partial(contenders.peer, workload, mode=mode) for mode in PEER_MODES}
    runs["floor"] = partial(contenders.ours, workload, "--mode", "floor")
    results = alternate(runs, rounds)

    gap = max(
        require_same_losses(ours, peer, f"{workload} against {mode}")
        for mode in PEER_MODES
        for ours, peer in zip(results["ours"], results[mode], strict=True)
    )
    ms = {name: statistics.median(r.step_ms for r in results[name]) for name in runs}
    mib = {name: statistics.median(r.peak_mib for r in results[name]) for name in runs}
    best = min(PEER_MODES, key=ms.__getitem__)
    by_round = [p.step_ms / o.step_ms for o, p in zip(results["ours"], results[best], strict=True)]
    ratio = ms[best] / ms["ours"]
    print_row(
        workload,
        *(f"{ms[name]:.3g}" for name in runs),
        f"{ratio:.2f}x ({min(by_round):.2f} to {max(by_round):.2f})",
        verdict(workload, ratio, contenders),
        f"{mib['ours']:.0f} / {mib['default']:.0f}" + " MISSED" * (mib["ours"] > mib["default"]),
        f"{gap:.0e}",
    )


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
        f"Goal: {verdict('start', peer / ours, contenders)}."
    )


def measure_loader(contenders: Contenders) -> None:
    small, large = 1_000_000, 10_000_000
    low, high = (contenders.ours("loader", "--samples", str(n)).peak_mib for n in (small, large))
    per_sample = (high - low) * 2**20 / (large - small)
    print(
        f"\nThe loader peaks at {low:.0f} MiB with {small:,} samples and {high:.0f} MiB with "
        f"{large:,}: {per_sample:.1f} bytes a sample, where the index takes 8."
    )


def measure_check(contenders: Contenders, rounds: int) -> None:
    seconds = statistics.median(contenders.check() for _ in range(rounds))
    print(f"\nddplaunch check: {seconds:.2f} s. Goal, on two CPU ranks: under 3 s.")


def main() -> None:
    parts = [*WORKLOADS, "start", "loader", "check", "checkpoints", "launcher", "nodes"]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all")
    parser.add_argument("--build-dir", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.rounds < 1 or args.nproc < 1:
        parser.error("--rounds and --nproc must be at least 1")
    chosen = args.parts or parts
    contenders = Contenders(args.build_dir, args.nproc, args.device)

    print(f"{args.nproc} {args.device} ranks, medians of {args.rounds} rounds", file=sys.stderr)
    if workloads := [name for name in WORKLOADS if name in chosen]:
        times = ["ddplaunch, ms", *(f"Peer {mode}" for mode in PEER_MODES), "Floor"]
        ratios = ["Against the peer's best", "Goal", "Peak MiB, ours / default", "Loss gap"]
        print_row("Workload", *times, *ratios)
        print("|---" * (1 + len(times) + len(ratios)) + "|")
    for workload in workloads:
        measure_step(contenders, workload, args.rounds)
    if "start" in chosen:
        measure_start(contenders, args.rounds)
    if "loader" in chosen:
        measure_loader(contenders)
    if "check" in chosen:
        measure_check(contenders, args.rounds)
    if "checkpoints" in chosen:
        measure_checkpoints(contenders, args.rounds)
    if "launcher" in chosen:
        measure_launchers(contenders, args.rounds)
    if "nodes" in chosen:
        measure_nodes(contenders, args.rounds)


if __name__ == "__main__":
    main()
