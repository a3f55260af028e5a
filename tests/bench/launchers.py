"""Times the launcher itself beside torchrun: starting, idling, passing output on and failing."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from contenders import DEADLINE_SECONDS, TORCHRUN, Contenders, alternate, print_row

IDLE_SECONDS = 3
OUTPUT_BYTES = 500_000_000
SLEEPER = ("bash", "-c", "echo $RANK $BASHPID $PPID; exec sleep 600")


@contextmanager
def running(
    command: list[str], **variables: str
) -> Iterator[tuple[subprocess.Popen[str], IO[str]]]:
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | variables,
    ) as job:
        try:
            assert job.stdout is not None
            yield job, job.stdout
        finally:
            job.terminate()


def seconds_to_run(command: list[str]) -> float:
    start = time.perf_counter()
    # With a timeout, wait() would poll, and round the time up.
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - start


def rank_lines(output: IO[str]) -> dict[int, list[int]]:
    """The numbers on one line from each of two ranks, which starts with its rank."""
    lines = ([int(word) for word in output.readline().split()] for _ in range(2))
    return {numbers[0]: numbers[1:] for numbers in lines}


def status_field(path: Path, name: str) -> int:
    lines = path.read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def idle_cost(launcher: list[str]) -> tuple[float, int]:
    """The launcher's resident MiB, and how often any of its threads wakes up."""
    with running([*launcher, *SLEEPER]) as (job, output):
        folders = [Path(f"/proc/{pid}") for pid in {job.pid, rank_lines(output)[0][1]}]

        def wakeups() -> int:
            threads = (path for folder in folders for path in folder.glob("task/*/status"))
            return sum(status_field(path, "voluntary_ctxt_switches") for path in threads)

        time.sleep(1)
        before = wakeups()
        time.sleep(IDLE_SECONDS)
        kib = sum(status_field(folder / "status", "VmRSS") for folder in folders)
        return kib / 1024, wakeups() - before


def seconds_to_end(launcher: list[str]) -> float:
    with running([*launcher, *SLEEPER]) as (job, output):
        rank = rank_lines(output)[1][0]
        start = time.perf_counter()
        os.kill(rank, signal.SIGKILL)
        job.wait()
        return time.perf_counter() - start


def megabytes_a_second(launcher: list[str]) -> float:
    writer = f"yes {'x' * 99} | head -c {OUTPUT_BYTES // 2}"
    start = time.perf_counter()
    with subprocess.Popen([*launcher, "sh", "-c", writer], stdout=subprocess.PIPE) as job:
        counted = subprocess.check_output(["wc", "-c"], stdin=job.stdout, timeout=DEADLINE_SECONDS)
    if int(counted) != OUTPUT_BYTES:
        sys.exit(f"{int(counted)} of {OUTPUT_BYTES} bytes came through")
    return OUTPUT_BYTES / 1e6 / (time.perf_counter() - start)


def medians(rounds: int, *runs: Callable[[], float]) -> list[float]:
    results = alternate({str(number): run for number, run in enumerate(runs)}, rounds)
    return [statistics.median(results[str(number)]) for number in range(len(runs))]


def report(case: str, ours: str, theirs: str, goal: str, met: bool) -> None:
    print_row(case, ours, theirs, f"{goal} {'met' if met else 'MISSED'}")


def measure_launchers(contenders: Contenders, rounds: int) -> None:
    def ours(ranks: int) -> list[str]:
        return [
            str(contenders.build_dir / "bin/ddplaunch"),
            "--device",
            "cpu",
            "--nproc",
            str(ranks),
        ]

    def theirs(ranks: int) -> list[str]:
        return [*TORCHRUN, "--nproc-per-node", str(ranks), "--no-python"]

    def compare(case: str, share: int, *runs: Callable[[], float]) -> None:
        own, peer = medians(rounds, *runs)
        report(
            case,
            f"{own:.3f} s",
            f"{peer:.2f} s, {peer / own:.1f}x",
            f"{share}x",
            peer / own >= share,
        )

    print()
    print_row("Case", "ddplaunch", "torchrun", "Goal")
    print("|---" * 4 + "|")
    for ranks, share in ((2, 40), (64, 10)):
        runs = (partial(seconds_to_run, [*launcher(ranks), "true"]) for launcher in (ours, theirs))
        compare(f"A no-op at {ranks} ranks", share, *runs)
    few, many = medians(rounds, *(partial(seconds_to_run, [*ours(n), "true"]) for n in (64, 640)))
    report(
        "A no-op at 640 ranks",
        f"{many:.2f} s, {many / few:.1f} times 64's",
        "",
        "about 10",
        many / few < 12.5,
    )

    (mib, wakeups), (peer_mib, peer_wakeups) = idle_cost(ours(2)), idle_cost(theirs(2))
    report("Idle, resident", f"{mib:.1f} MiB", f"{peer_mib:.0f} MiB", "20 MiB", mib <= 20)
    report(
        f"Idle, wake-ups in {IDLE_SECONDS} s", str(wakeups), str(peer_wakeups), "0", wakeups == 0
    )

    (rate,) = medians(rounds, partial(megabytes_a_second, ours(2)))
    report("Output, in lines of 100 bytes", f"{rate:.0f} MB/s", "", "200 MB/s", rate >= 200)
    own, peer = medians(
        rounds, *(partial(seconds_to_end, launcher(2)) for launcher in (ours, theirs))
    )
    report("A rank's death to the job's exit", f"{own:.3f} s", f"{peer:.2f} s", "0.2 s", own <= 0.2)
