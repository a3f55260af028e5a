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

WORKLOADS = ("mlp", "wide", "transformer", "conv", "gpt2", "resnet50")
MIXED_PRECISION_WORKLOADS = ("gpt2", "resnet50")
# The table's names for our modes, and workloads.so's.
OWN_MODES = {"whole": "default", "split": "split", "sharded": "sharded", "graph": "graph"}
PEER_MODES = ("default", "tuned", "zero", "fsdp2", "compile", "reduce-overhead")
DEADLINE_SECONDS = 900
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
# The allocator settings with which the peer is at its best.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def has_fast_bfloat16() -> bool:
    """Without AVX-512, PyTorch multiplies bfloat16 matrices 10 to 30 times slower than floats."""
    return "avx512bw" in Path("/proc/cpuinfo").read_text()


@dataclass(frozen=True)
class Result:
    """What a run prints: peer_ddp.py describes the fields."""

    step_ms: float
    items: int
    peak_mib: float
    losses: list[float]
    wall_seconds: float

    @staticmethod
    def read(output: str, wall_seconds: float) -> "Result":
        line = next(line for line in output.splitlines() if line.startswith('{"step_ms"'))
        # fmt and Python's json spell these differently.
        figures = json.loads(line.replace("nan", "NaN").replace("inf", "Infinity"))
        return Result(**figures, wall_seconds=wall_seconds)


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
        return self.figures_of(command, variables)

    def figures_of(
        self, command: list[str], variables: dict[str, str] | None = None
    ) -> dict[str, float]:
        return dict(json.loads(self._time(command, variables or {})[0].splitlines()[-1]))

    def check(self) -> float:
        """Returns the seconds that ddplaunch check takes."""
        choices = ["--nproc", str(self.ranks), "--device", self.device]
        return self._time([str(self.build_dir / "bin/ddplaunch"), "check", *choices], {})[1]

    def peer(self, *arguments: str, mode: str = "default") -> Result:
        return self.run(mode, *arguments)

    def run(self, mode: str, *arguments: str) -> Result:
        return self._run(*self.command(mode, *arguments))

    def command(self, mode: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
        """The words and variables for a mode of either side, or for the floor."""
        if self.device == "cpu" and not has_fast_bfloat16():
            arguments = (*arguments, "--float32")
        if mode not in (*PEER_MODES, "tp"):
            return self.workload(*arguments, "--mode", OWN_MODES.get(mode, mode)), self._threads()
        torchrun = [*TORCHRUN, "--nproc-per-node", str(self.ranks)]
        script = str(Path(__file__).with_name("peer_ddp.py"))
        variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **self._threads()}
        if mode != "default":
            variables |= TUNED_MALLOC
        if self.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        # With conda-forge's torch, Inductor's test for vector instructions needs this library.
        if mode == "compile" and (sleef := Path(sys.prefix, "lib/libsleef.so.3")).exists():
            variables["LD_PRELOAD"] = str(sleef)
        return [*torchrun, script, *arguments, "--mode", mode], variables

    def workload(self, *arguments: str, backend: str = "auto", device: str = "") -> list[str]:
        launcher = [str(self.build_dir / "bin/ddplaunch"), "--nproc", str(self.ranks)]
        choices = ["--device", device or self.device, "--backend", backend]
        return [*launcher, *choices, str(self.build_dir / "tests/workloads.so"), *arguments]

    def _run(self, command: list[str], variables: dict[str, str]) -> Result:
        return Result.read(*self._time(command, variables))

    def _threads(self) -> dict[str, str]:
        threads = max(1, len(os.sched_getaffinity(0)) // self.ranks)
        return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}

    def _time(self, command: list[str], variables: dict[str, str]) -> tuple[str, float]:
        environment = {**os.environ, **self._threads(), **variables}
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


def loss_tolerance(workload: str, device: str) -> float:
    # bfloat16 has 8 bits, and each mode rounds at other points. GPT-2's many tokens even that out.
    if workload in MIXED_PRECISION_WORKLOADS:
        return 1e-2 if workload == "gpt2" else 2e-2
    return 1e-4 if device == "cpu" else 2e-3  # cuDNN computes convolutions with TF32's 11 bits.


def require_same_losses(ours: Result, peer: Result, what: str, tolerance: float) -> float:
    """Exits unless the losses agree at every step. Returns the largest difference."""
    if max(peer.losses) - min(peer.losses) < 5 * tolerance:
        sys.exit(f"{what}: the loss hardly moves, so agreement would prove nothing: {peer.losses}")
    gaps = [abs(a - b) for a, b in zip(ours.losses, peer.losses, strict=True)]
    for step, gap in enumerate(gaps, start=1):
        # Rounding adds up. After mlp's 500 steps, the peer's own modes can differ by 1.5e-4.
        limit = tolerance * max(1, step / 100)
        if not gap <= limit:
            sys.exit(
                f"{what}: the losses differ by {gap:.1e} at step {step}, where {limit:.1e} is "
                f"allowed.\nddplaunch: {ours.losses[:step]}\npeer: {peer.losses[:step]}"
            )
    return max(gaps)
