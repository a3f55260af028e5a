"""Two levels, hybrid sharding and tensor parallelism, beside PyTorch's DDP, HSDP and TP."""

import statistics
import subprocess
from collections.abc import Callable
from functools import partial

from contenders import (
    Contenders,
    Result,
    alternate,
    loss_tolerance,
    print_head,
    print_row,
    require_same_losses,
)
from goals import verdict
from nodes import TwoNodes, two_hosts

MESH_WORKLOADS = ("wide", "transformer")
LINK = "root tbf rate 1gbit burst 256kb latency 100ms"
Run = Callable[[], Result]


def bytes_so_far(job: TwoNodes) -> int:
    """In both directions, with the packets' headers."""
    table = subprocess.check_output([*job.hosts[0], "cat", "/proc/net/dev"], text=True)
    counts = table.split("eth0:")[1].split()
    return int(counts[0]) + int(counts[8])


def megabytes_a_step(job: TwoNodes, *arguments: str, backend: str = "auto") -> float:
    """From two runs of different lengths, so that start-up does not count."""
    used = []
    for steps in (2, 6):
        before = bytes_so_far(job)
        job.ours(*arguments, f"--steps={steps}", backend=backend)
        used.append(bytes_so_far(job) - before)
    return (used[1] - used[0]) / 4 / 1e6


def compare(name: str, case: str, goal: float, runs: dict[str, Run], rounds: int) -> None:
    """`runs` has ours first, and then the peer's modes. The fastest of those counts."""
    results = alternate(runs, rounds)
    own, *peers = runs
    gap = require_same_losses(
        results[own][0], results[peers[0]][0], f"{name}, {case}", loss_tolerance(name, "cpu")
    )
    ms = {side: statistics.median(r.step_ms for r in results[side]) for side in runs}
    best = min(peers, key=lambda side: ms[side])
    ratio = ms[best] / ms[own]
    figures = (f"{ms[own]:.0f}", f"{ms[best]:.0f} ({best})", f"{ratio:.2f}x", f"{gap:.0e}")
    print_row(case, name, *figures, verdict(f"{goal}x", ratio >= goal))


def measure_bytes(job: TwoNodes) -> None:
    print_head(
        "MB between the nodes in a step", "Hybrid", "Fully sharded", "Over Gloo alone", "Goal"
    )
    for title, arguments in (
        ("transformer, Sharded", ("transformer", "--mode=sharded")),
        ("gpt2, Sharded, two micro-batches", ("gpt2", "--mode=sharded", "--float32")),
        ("transformer, split state", ("transformer", "--mode=split")),
    ):
        hybrid = megabytes_a_step(job, *arguments, "--hybrid")
        full = [megabytes_a_step(job, *arguments, backend=backend) for backend in ("auto", "gloo")]
        cells = (f"{value:.1f} ({hybrid / value:.2f})" for value in full)
        print_row(title, f"{hybrid:.1f}", *cells, verdict("half", hybrid <= full[0] / 2))


def measure_meshes(contenders: Contenders, rounds: int) -> None:
    one_node = Contenders(contenders.build_dir, 2, "cpu")
    with two_hosts() as hosts:
        for host in hosts:
            subprocess.run([*host, "tc", "qdisc", "add", "dev", "eth0", *LINK.split()], check=True)
        job = TwoNodes(contenders.build_dir, hosts, 2)
        measure_bytes(job)
        print_head("Case", "Workload", "ddplaunch, ms", "Peer, ms", "Lead", "Losses' gap", "Goal")
        for name in MESH_WORKLOADS:
            compare(name, "Whole replicas", 1.4, job.against_ddp(name), rounds)
            hybrid = partial(job.ours, name, "--mode=sharded", "--hybrid")
            hsdp = partial(job.peer, name, "hsdp")
            compare(name, "Hybrid sharding", 1.3, {"ours": hybrid, "hsdp": hsdp}, rounds)
    for name in MESH_WORKLOADS:
        runs: dict[str, Run] = {
            "ours": partial(one_node.ours, name, "--tensor=2"),
            "tp": partial(one_node.peer, name, mode="tp"),
        }
        compare(name, "Tensor parallelism", 1.3, runs, rounds)
