"""How the cost grows: with a tensor's size, the ranks, other processes and the model."""

import os
import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial

from contenders import Contenders, alternate, loss_tolerance, print_head, print_row
from steps import TITLES, race

# Fewer than usual, as a crowded step is several times as long.
CROWDED_STEPS = {"mlp": 200, "wide": 8, "transformer": 10, "conv": 10}


def measure_all_reduce(contenders: Contenders, rounds: int) -> None:
    backends = ("auto", "gloo")
    runs = {name: partial(contenders.figures, "all_reduce", backend=name) for name in backends}
    results = alternate(dict(runs), rounds)
    ours = "Shared memory" if contenders.device == "cpu" else "NCCL"
    print_head("All-reduce", f"{ours}, ms", "Gloo, ms", "Times as fast")
    for size in results["auto"][0]:
        own, gloo = (statistics.median(run[size] for run in results[name]) for name in backends)
        kib = int(size) >> 10
        label = f"{kib} KiB" if kib < 1024 else f"{kib >> 10} MiB"
        print_row(label, f"{own:.3g}", f"{gloo:.3g}", f"{gloo / own:.1f}")


def measure_crowding(contenders: Contenders, rounds: int) -> None:
    """Always on CPUs, as two ranks cannot share a GPU."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    print_head(
        "On 2 cores", "Ranks", "DDP, ms", "ZeRO-2", "Peer tuned or zero", "Times as fast, at least"
    )
    for workload, steps in CROWDED_STEPS.items():
        for ranks in (4, 8):
            crowd = replace(contenders, ranks=ranks, device="cpu")
            names = ["whole", "split", "tuned", "zero"]
            one = race(crowd, [workload, "--steps", str(steps)], names, rounds)
            one.loss_gap(loss_tolerance(workload, "cpu"))
            least = min(one.lead("whole"), one.lead("split"))
            print_row(
                workload,
                str(ranks),
                *(f"{one.ms(name):.3g}" for name in ("whole", "split", one.best_peer())),
                f"{least:.2f}x {'met' if least >= 1 else 'MISSED'}",
            )
    os.sched_setaffinity(0, allowed)


def measure_busy_host(contenders: Contenders, rounds: int) -> None:
    """One other process computes all the time, on whichever core the system gives it."""
    names = ["whole", "split", "tuned", "zero"]
    print_head("On a busy host", "DDP, ms", "ZeRO-2", "Peer tuned or zero", "ZeRO-2, times as fast")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as competitor:
        try:
            for workload in CROWDED_STEPS:
                one = race(contenders, [workload], names, rounds)
                best = one.best_peer()
                times = (f"{one.ms(name):.3g}" for name in ("whole", "split", best))
                print_row(workload, *times, one.ratio_with_range("split", best))
        finally:
            competitor.kill()


def measure_size(contenders: Contenders, rounds: int) -> None:
    names = ["whole", "split", "sharded", "floor"]
    print_head("Ten times the layers", *(TITLES[name] for name in names))
    for workload in ("wide", "transformer"):
        small, large = (
            race(contenders, [workload, "--steps", "8", "--times", times], names, rounds)
            for times in ("1", "10")
        )
        print_row(
            f"{workload}, times as long",
            *(f"{large.ms(name) / small.ms(name):.1f}" for name in names),
        )
        print_row(f"{workload}, peak MiB", *(f"{large.mib(name):.0f}" for name in names))
