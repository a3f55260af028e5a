"""Runs one workload under ddplaunch or under torchrun, and reads what it prints."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

WORKLOADS = ("mlp", "wide", "transformer", "conv")
LOSS_TOLERANCE = 1e-4
DEADLINE_SECONDS = 900
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
# The allocator settings with which the peer is at its best.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


@dataclass(frozen=True)
class Result:
    step_ms: float
    peak_mib: float
    losses: list[float]
    wall_seconds: float


@dataclass(frozen=True)
class Contenders:
    """Both sides get the same ranks, devices and threads. The peer uses this interpreter."""

    build_dir: Path
    ranks: int
    device: str

    def ours(self, *arguments: str, backend: str = "auto") -> Result:
        return self._run(self.workload(*arguments, backend=backend), {})

    def has_goals(self) -> bool:
        return (self.ranks, self.device) == (2, "cpu")

    def verdict(self, goal: float, ratio: float) -> str:
        if not self.has_goals():
            return "none"
        return f"{goal}x {'met' if ratio >= goal else 'MISSED'}"

    def figures(
        self, *arguments: str, simulated: bool = False, backend: str = "auto"
    ) -> dict[str, float]:
        """For a workload that prints figures of its own. It may run on the simulated devices."""
        command, variables = self.workload(*arguments, backend=backend), {}
        if simulated:
            rig = self.build_dir / "tests/rig"
            command = [str(rig / "ddplaunch"), *self.workload(*arguments, device="cuda")[1:]]
            variables = {"RIG_DEVICES": "libsim_devices.so", "LD_LIBRARY_PATH": str(rig)}
        return dict(json.loads(self._time(command, variables)[0].splitlines()[-1]))

    def check(self) -> float:
        """Returns the seconds that ddplaunch check takes."""
        choices = ["--nproc", str(self.ranks), "--device", self.device]
        return self._time([str(self.build_dir / "bin/ddplaunch"), "check", *choices], {})[1]

    def peer(self, *arguments: str, mode: str = "default") -> Result:
        torchrun = [*TORCHRUN, "--nproc-per-node", str(self.ranks)]
        script = str(Path(__file__).with_name("peer_ddp.py"))
        variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if mode != "default":
            variables |= TUNED_MALLOC
        if self.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return self._run([*torchrun, script, *arguments, "--mode", mode], variables)

    def workload(self, *arguments: str, backend: str = "auto", device: str = "") -> list[str]:
        launcher = [str(self.build_dir / "bin/ddplaunch"), "--nproc", str(self.ranks)]
        choices = ["--device", device or self.device, "--backend", backend]
        return [*launcher, *choices, str(self.build_dir / "tests/workloads.so"), *arguments]

    def _run(self, command: list[str], variables: dict[str, str]) -> Result:
        output, wall_seconds = self._time(command, variables)
        return Result(**json.loads(output.splitlines()[-1]), wall_seconds=wall_seconds)

    def _time(self, command: list[str], variables: dict[str, str]) -> tuple[str, float]:
        threads = max(1, len(os.sched_getaffinity(0)) // self.ranks)
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, **variables}
        start = time.perf_counter()
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
            check=False,
        )
        wall_seconds = time.perf_counter() - start
        if done.returncode != 0:
            sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
        return done.stdout, wall_seconds


def alternate(runs: dict[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Reverses the order each round, so that a machine that drifts favours nobody."""
    results: dict[str, list[T]] = defaultdict(list)
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            results[name].append(runs[name]())
    return results


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_head(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def require_same_losses(ours: Result, peer: Result, what: str) -> float:
    """Exits unless the losses agree at every step. Returns the largest difference."""
    gaps = [abs(a - b) for a, b in zip(ours.losses, peer.losses, strict=True)]
    if not all(gap <= LOSS_TOLERANCE for gap in gaps):
        sys.exit(f"{what}: the losses differ.\nddplaunch: {ours.losses}\npeer: {peer.losses}")
    return max(gaps)
