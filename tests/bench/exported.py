"""Models that are written in Python: exported and trained by ddplaunch, or under torch.compile."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from contenders import (
    Contenders,
    Result,
    alternate,
    has_fast_bfloat16,
    loss_tolerance,
    print_head,
    print_row,
)
from steps import Race, rounded

STEP_GOALS = {"transformer": 1.3, "gpt2": 1.1, "resnet50": 1.05}
START_GOAL = 10.0
MODES = ("whole", "split", "compile")
EXPORTER_PATH = {"PYTHONPATH": str(Path(__file__).parents[2] / "python")}


def export_command(device: str, workload: str, path: Path) -> list[str]:
    script = str(Path(__file__).with_name("export_workload.py"))
    casts = ["--float32"] if device == "cpu" and not has_fast_bfloat16() else []
    return [sys.executable, script, workload, str(path), "--device", device, *casts]


def arguments_for(mode: str, workload: str, path: Path) -> list[str]:
    return [workload] if mode == "compile" else [workload, "--model", str(path)]


def print_exported(contenders: Contenders, races: Mapping[str, tuple[Race, Race]]) -> None:
    """Each workload has a race of whole runs, and a race of runs of one step."""
    print_head("Exported, a step in ms", "DDP", "ZeRO-2", "Peer compile", "DDP", "ZeRO-2", "Goal")
    for name, (steps, _) in races.items():
        times = [rounded(steps.ms(mode)) for mode in MODES]
        leads = [steps.ratio_with_range(mode, "compile") for mode in ("whole", "split")]
        print_row(name, *times, *leads, contenders.verdict(STEP_GOALS[name], steps.lead("split")))
    print_head("Exported", "Start, s", "The peer's", "Goal", "Peak MiB", "The peer's", "Loss gap")
    for name, (steps, starts) in races.items():
        ours, peer = (
            statistics.median(result.wall_seconds for result in starts.results[mode])
            for mode in ("whole", "compile")
        )
        start = f"{peer / ours:.1f}x, {contenders.verdict(START_GOAL, peer / ours)}"
        memory = [f"{steps.mib(mode):.0f}" for mode in ("whole", "compile")]
        gap = steps.loss_gap(loss_tolerance(name, contenders.device))
        print_row(name, f"{ours:.2f}", f"{peer:.2f}", start, *memory, f"{gap:.0e}")


def measure_exported(contenders: Contenders, rounds: int) -> None:
    def race(workload: str, path: Path, modes: tuple[str, ...], *more: str) -> Race:
        def run(mode: str) -> Result:
            return contenders.run(mode, *arguments_for(mode, workload, path), *more)

        return Race(alternate({mode: partial(run, mode) for mode in modes}, rounds))

    races = {}
    with tempfile.TemporaryDirectory() as folder:
        for workload in STEP_GOALS:
            path = Path(folder, f"{workload}.ddpm")
            command = export_command(contenders.device, workload, path)
            subprocess.run(command, env=os.environ | EXPORTER_PATH, check=True)
            # Compiling takes memory and time. The peer is measured only once its cache is warm.
            contenders.run("compile", workload, "--steps", "2")
            steps = race(workload, path, MODES)
            races[workload] = steps, race(workload, path, ("whole", "compile"), "--steps", "1")
    print_exported(contenders, races)
