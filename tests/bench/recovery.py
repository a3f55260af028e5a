"""What failures cost a job, beside torchrun with restarts and torchft."""

import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from contenders import (
    DEADLINE_SECONDS,
    TORCHRUN,
    TUNED_MALLOC,
    Contenders,
    alternate,
    print_head,
    print_row,
)
from goals import verdict
from launchers import running, status_field
from nodes import Command, launchers

PEER_SECONDS = 120  # torchrun needs that long to resume from a checkpoint at all.
GOALS = {60: 0.95, 15: 0.90}  # By the seconds between kills.
SETTLE_SECONDS = 4  # Until the standbys are ready.
RESTARTS = "--max-restarts=1000"
PEER_SCRIPT = str(Path(__file__).with_name("peer_recovery.py"))
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONUNBUFFERED": "1",
    # Without this, torchrun's restart mostly hangs on the last attempt's keys.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "TORCHFT_LIGHTHOUSE": "http://localhost:29510",
    **TUNED_MALLOC,
}
# The commands of a job, given its directory for checkpoints.
Commands = Callable[[str], list[Command]]


@dataclass(frozen=True)
class Line:
    time: float
    step: int
    rank: int
    pid: int
    seconds_in_step_call: float
    digest: int


class Run:
    """The lines that a job's ranks have printed so far."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self._changed = threading.Condition()

    def read(self, output: IO[str]) -> None:
        for words in map(str.split, output):
            if len(words) != 6 or words[0] != "step":
                continue
            step, rank, pid = map(int, words[1:4])
            line = Line(time.perf_counter(), step, rank, pid, float(words[4]), int(words[5]))
            with self._changed:
                self.lines.append(line)
                self._changed.notify_all()

    def await_line(self, is_wanted: Callable[[Line], bool]) -> Line:
        """The first such line from now on."""
        with self._changed:
            start = len(self.lines)
            found = self._changed.wait_for(
                lambda: next(filter(is_wanted, self.lines[start:]), None), DEADLINE_SECONDS
            )
        if found is None:
            sys.exit("A job of the recovery benchmark takes no more steps.")
        return found

    def await_step_of(self, rank: int) -> Line:
        return self.await_line(lambda line: line.rank == rank)


@contextmanager
def training(commands: Commands) -> Iterator[Run]:
    """torchft listens on all addresses, so each job gets a network of its own."""
    script = "hostname localhost && ip link set lo up && echo && exec sleep infinity"
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        holder, says = stack.enter_context(
            running(["unshare", "--net", "--uts", "sh", "-c", script])
        )
        if not says.readline():
            sys.exit("The benchmark of recovery makes network namespaces. Run it as root.")
        inside, run = ["nsenter", f"--target={holder.pid}", "--net", "--uts"], Run()
        for command in commands(directory):
            job = stack.enter_context(
                subprocess.Popen(
                    [*inside, *command],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                    env=os.environ | VARIABLES,
                )
            )
            reader = threading.Thread(target=run.read, args=(job.stdout,))
            reader.start()
            stack.callback(reader.join)
            stack.callback(job.terminate)
        for rank in (0, 1):
            run.await_step_of(rank)
        yield run


def ours(build_dir: Path, flags: list[str], directory: str) -> list[Command]:
    launcher = [str(build_dir / "bin/ddplaunch"), "--device=cpu", "--nproc=2", *flags]
    return [[*launcher, *trainer(build_dir, directory)]]


def ours_on_three_nodes(build_dir: Path, directory: str) -> list[Command]:
    flags = ("--nnodes=2:3", "--nproc=1", RESTARTS)
    return launchers(build_dir, 3, *flags, *trainer(build_dir, directory))


def trainer(build_dir: Path, directory: str) -> Command:
    return [str(build_dir / "tests/workloads.so"), "recover", "--directory", directory]


def with_torchrun(directory: str) -> list[Command]:
    return [[*TORCHRUN, "--nproc-per-node=2", RESTARTS, PEER_SCRIPT, "ddp", directory]]


def with_torchft(directory: str) -> list[Command]:
    lighthouse = str(Path(sys.executable).with_name("torchft_lighthouse"))
    timing = ["--quorum_tick_ms=10", "--join_timeout_ms=1000", "--heartbeat_timeout_ms=1000"]
    shared_store = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=0"  # torchft serves no store itself.
    replica = [*TORCHRUN, RESTARTS, PEER_SCRIPT, "torchft", directory]
    return [
        [lighthouse, "--bind=127.0.0.1:29510", "--min_replicas=1", *timing],
        *(["env", shared_store, f"REPLICA={number}", *replica] for number in (0, 1)),
    ]


def train_with_kills(commands: Commands, seconds: int, period: int | None) -> tuple[float, Run]:
    """Kills a random rank at a random moment of each period. Returns the steps a second."""
    choices = random.Random(0)
    offset = choices.uniform(0.3, 0.7) * (period or 0)
    with training(commands) as run:
        first = run.await_step_of(0)
        for second in range(0, seconds, period) if period else ():
            time.sleep(max(0, first.time + second + offset - time.perf_counter()))
            os.kill(run.await_step_of(choices.randrange(2)).pid, signal.SIGKILL)
        time.sleep(max(0, first.time + seconds - time.perf_counter()))
        return (run.lines[-1].step - first.step) / (time.perf_counter() - first.time), run


def require_same_weights(killed: Run, unbroken: Run) -> None:
    expected = {line.step: line.digest for line in unbroken.lines if line.digest}
    compared = [line for line in killed.lines if line.step in expected]
    if not compared or any(line.digest != expected[line.step] for line in compared):
        sys.exit("The run that was killed has other weights than the unbroken one.")


def share_in_step_call(run: Run) -> float:
    lines = [line for line in run.lines if line.rank == 0]
    return sum(line.seconds_in_step_call for line in lines[1:]) / (lines[-1].time - lines[0].time)


def measure_failures(contenders: Contenders, rounds: int) -> None:
    def of_ours(period: int | None, *flags: str) -> Callable[[], tuple[float, Run]]:
        commands = partial(ours, contenders.build_dir, list(flags))
        return partial(train_with_kills, commands, max(GOALS), period)

    runs = {"unbroken": of_ours(None)} | {str(n): of_ours(n, RESTARTS) for n in GOALS}
    results = alternate(runs, rounds)
    rate = statistics.median(own for own, _ in results["unbroken"])
    cells = []
    for period, goal in GOALS.items():
        shares = []
        for (own, run), (usual, unbroken) in zip(
            results[str(period)], results["unbroken"], strict=True
        ):
            require_same_weights(run, unbroken)
            shares.append(own / usual)
        share = statistics.median(shares)
        spread = f"{share:.1%} ({min(shares):.1%} to {max(shares):.1%})"
        cells.append(f"{spread}, goal {verdict(f'{goal:.0%}', share >= goal)}")
    print_head("Steps made", "Unbroken, steps/s", *(f"A kill every {n} s" for n in GOALS))
    print_row("ddplaunch", f"{rate:.2f}", *cells)
    # ctx.step has other work too, such as the check for NaN.
    with_snapshots, without = (
        statistics.median(share_in_step_call(run) for _, run in results[name])
        for name in (str(max(GOALS)), "unbroken")
    )
    cost = with_snapshots - without
    print(f"\nSnapshots take {cost:.2%} of the time. Goal: {verdict('3%', cost <= 0.03)}.")


def measure_peers_failures(_contenders: Contenders, _rounds: int) -> None:
    print_head("Steps made", "Unbroken, steps/s", *(f"A kill every {n} s" for n in GOALS))
    for name, commands in (("torchrun", with_torchrun), ("torchft", with_torchft)):
        rate, _ = train_with_kills(commands, PEER_SECONDS // 3, None)
        shares = (train_with_kills(commands, PEER_SECONDS, period)[0] / rate for period in GOALS)
        print_row(name, f"{rate:.2f}", *(f"{share:.1%}" for share in shares))


def seconds_to_next_step(commands: Commands, kills_first_node: bool = False) -> tuple[float, float]:
    """From a kill to the start of the next step, and to its end."""
    with training(commands) as run:
        time.sleep(SETTLE_SECONDS)
        victim = run.await_step_of(0 if kills_first_node else 1).pid
        if kills_first_node:  # Its launcher is the rank's parent.
            victim = status_field(Path(f"/proc/{victim}/status"), "PPid")
        old = {line.pid for line in run.lines}
        kill_time = time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        resumed = run.await_line(lambda line: line.pid not in old)
        stepped = run.await_line(lambda line: line.step > resumed.step)
        new = [line for line in run.lines if line.pid not in old and line.step == resumed.step]
        return new[-1].time - kill_time, stepped.time - kill_time


def measure_restarts(contenders: Contenders, rounds: int) -> None:
    def of_ours(*flags: str) -> Callable[[], tuple[float, float]]:
        return partial(
            seconds_to_next_step, partial(ours, contenders.build_dir, [RESTARTS, *flags])
        )

    three_nodes = partial(ours_on_three_nodes, contenders.build_dir)
    runs: dict[str, Callable[[], tuple[float, float]]] = {
        "A rank, under torchrun": partial(seconds_to_next_step, with_torchrun),
        "A rank": of_ours(),
        "A rank, with --standby off": of_ours("--standby=off"),
        "The first of three nodes": partial(seconds_to_next_step, three_nodes, True),
    }
    seconds = {
        name: [statistics.median(column) for column in zip(*results, strict=True)]
        for name, results in alternate(runs, rounds).items()
    }
    print_head("Seconds from a kill", "To the start of the next step", "To its end")
    for name, figures in seconds.items():
        print_row(name, *(f"{figure:.3f}" for figure in figures))
    peer, own, _, first_node = seconds.values()
    leads = (peer[column] / own[column] for column in (0, 1))
    print_row("A rank, times as fast", *(f"{x:.1f}, goal {verdict('20', x >= 20)}" for x in leads))
    ratios = (first_node[column] / own[column] for column in (0, 1))
    print_row("The node, times a rank", *(f"{x:.1f}, goal {verdict('3', x <= 3)}" for x in ratios))
