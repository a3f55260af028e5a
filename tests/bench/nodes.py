"""Jobs of several nodes: a step across a link, many launchers at once, and a node's death."""

import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from contenders import (
    DEADLINE_SECONDS,
    TUNED_MALLOC,
    WORKLOADS,
    Contenders,
    Result,
    alternate,
    loss_tolerance,
    print_row,
    require_same_losses,
)
from launchers import medians, running

Command = list[str]
PEER_MODES = ("default", "tuned")


@contextmanager
def two_hosts() -> Iterator[list[Command]]:
    """What runs a command in each of two network namespaces, which a veth joins."""
    holder = ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]
    with running(holder) as (first, first_says), running(holder) as (second, second_says):
        if not (first_says.readline() and second_says.readline()):
            sys.exit("The benchmark of nodes makes network namespaces. Run it as root.")
        hosts = [["nsenter", f"--target={job.pid}", "--net"] for job in (first, second)]
        link = f"ip link add eth0 type veth peer name eth0 netns {second.pid}"
        subprocess.run([*hosts[0], *link.split()], check=True)
        for number, host in enumerate(hosts):
            address = f"address add 10.9.0.1{number}/24 dev eth0"
            for words in (address, "link set eth0 up", "link set lo up"):
                subprocess.run([*host, "ip", *words.split()], check=True)
        yield hosts


def run_on_both(
    hosts: list[Command], launcher: Command, program: Command, ranks: int, given: dict[str, str]
) -> Result:
    meeting = ["--nnodes=2", f"--nproc-per-node={ranks}", "--master-addr=10.9.0.10"]
    first, second = (
        [*host, *launcher, *meeting, f"--node-rank={number}", *program]
        for number, host in enumerate(hosts)
    )
    threads = str(max(1, len(os.sched_getaffinity(0)) // (2 * ranks)))
    variables = given | {
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": threads,
        "CUDA_VISIBLE_DEVICES": "",
    }
    with running(second, **variables) as (other, _):
        done = subprocess.run(
            first,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
            check=False,
        )
        if done.returncode != 0:
            sys.exit(f"{' '.join(first)} exited with {done.returncode}:\n{done.stderr}")
        other.wait(DEADLINE_SECONDS)
    return Result.read(done.stdout, wall_seconds=0)


@dataclass(frozen=True)
class TwoNodes:
    """Runs a workload on the hosts of two_hosts(), with `ranks` on each."""

    build_dir: Path
    hosts: list[Command]
    ranks: int

    def ours(self, *arguments: str, backend: str = "auto") -> Result:
        launcher = [str(self.build_dir / "bin/ddplaunch"), "--device=cpu", f"--backend={backend}"]
        program = [str(self.build_dir / "tests/workloads.so"), *arguments]
        return run_on_both(self.hosts, launcher, program, self.ranks, {})

    def peer(self, name: str, mode: str) -> Result:
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        program = [str(Path(__file__).with_name("peer_ddp.py")), name, f"--mode={mode}"]
        variables = {} if mode == "default" else TUNED_MALLOC
        return run_on_both(self.hosts, torchrun, program, self.ranks, variables)

    def against_ddp(self, name: str) -> dict[str, Callable[[], Result]]:
        peers = {mode: partial(self.peer, name, mode) for mode in PEER_MODES}
        return {"ours": partial(self.ours, name), **peers}


def measure_steps(build_dir: Path, rounds: int) -> None:
    print()
    print_row(
        "Two nodes", "ddplaunch, ms", *(f"Peer {mode}" for mode in PEER_MODES), "Against the better"
    )
    print("|---" * 5 + "|")
    with two_hosts() as hosts:
        for name in WORKLOADS:
            runs = TwoNodes(build_dir, hosts, 1).against_ddp(name)
            results = alternate(runs, rounds)
            require_same_losses(
                results["ours"][0],
                results["default"][0],
                f"{name} on two nodes",
                loss_tolerance(name, "cpu"),
            )
            ms = {side: statistics.median(r.step_ms for r in results[side]) for side in runs}
            ratio = min(ms[mode] for mode in PEER_MODES) / ms["ours"]
            print_row(
                name,
                *(f"{value:.3g}" for value in ms.values()),
                f"{ratio:.2f}x {'met' if ratio >= 1 else 'MISSED'}",
            )


def launchers(build_dir: Path, count: int, *program: str) -> list[Command]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = [f"--nnodes={count}", f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}"]
    launcher = [str(build_dir / "bin/ddplaunch"), "--device=cpu", *meeting]
    return [[*launcher, f"--node-rank={number}", *program] for number in range(count)]


def run_no_op(build_dir: Path, count: int) -> tuple[float, float]:
    """The seconds until all launchers have ended, and node 0's of the CPU."""
    start = time.perf_counter()
    pids = [
        os.posix_spawn(words[0], words, os.environ) for words in launchers(build_dir, count, "true")
    ]
    endings = [os.wait4(pid, 0) for pid in pids]
    if any(status != 0 for _, status, _ in endings):
        sys.exit(f"Of {count} launchers, some have failed.")
    return time.perf_counter() - start, endings[0][2].ru_utime + endings[0][2].ru_stime


def seconds_to_notice_a_kill(build_dir: Path) -> float:
    commands = launchers(build_dir, 2, "sh", "-c", "echo $PPID; exec sleep 600")
    with ExitStack() as stack:
        (first, _), (_, second_says) = (stack.enter_context(running(words)) for words in commands)
        daemon = int(second_says.readline())
        start = time.perf_counter()
        os.kill(daemon, signal.SIGKILL)
        first.wait()
        return time.perf_counter() - start


def measure_nodes(contenders: Contenders, rounds: int) -> None:
    build_dir = contenders.build_dir
    counts = (16, 64, 256)
    results = alternate({str(n): partial(run_no_op, build_dir, n) for n in counts}, rounds)
    wall = statistics.median(seconds for seconds, _ in results["64"])
    cpu = [1000 * statistics.median(used for _, used in results[str(n)]) for n in counts]
    low, high = ((cpu[i + 1] - cpu[i]) / (counts[i + 1] - counts[i]) for i in (0, 1))
    (notice,) = medians(rounds, partial(seconds_to_notice_a_kill, build_dir))
    print()
    print_row("Case", "Result", "Goal")
    print("|---|---|---|")
    print_row(
        "64 launchers join, run a no-op and end",
        f"{wall:.2f} s",
        f"3 s {'met' if wall < 3 else 'MISSED'}",
    )
    print_row(
        "Node 0's CPU time at 16, 64 and 256",
        f"{cpu[0]:.0f}, {cpu[1]:.0f} and {cpu[2]:.0f} ms: "
        f"{low:.2f} and then {high:.2f} ms more a node",
        "linear",
    )
    print_row(
        "A node's kill to the job's exit",
        f"{notice:.3f} s",
        f"1 s {'met' if notice < 1 else 'MISSED'}",
    )
    measure_steps(build_dir, rounds)
