"""The stages `exported` and `exported-speed`. Code for a GPU is compiled beside that GPU."""

import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from contenders import Contenders, Result
from correctness import on_every_rank
from exported import EXPORTER_PATH, MODES, STEP_GOALS, arguments_for, export_command, print_exported
from jobs import Figures, Jobs, Suite, require
from speed import require_loss_gap
from steps import Race
from target import Target


def stage_exported(target: Target) -> list[Suite]:
    def models(jobs: Jobs) -> Path:
        return jobs.folder.parent / "models"

    def export(jobs: Jobs) -> None:
        script = target.kit / "source/tests/integration/compiled_models.py"
        jobs.run([sys.executable, script, models(jobs), target.device], EXPORTER_PATH)

    def train(ranks: int, jobs: Jobs) -> Figures:
        require(models(jobs).exists(), "it needs the suite export")
        variables = {**jobs.variables, "COMPILED_MODELS": str(models(jobs))}
        return on_every_rank(target, "Compiled", ranks, replace(jobs, variables=variables))

    return [
        Suite("export", 300, export),
        Suite("Compiled.one", 60, partial(train, 1)),
        Suite("Compiled.all", 120, partial(train, target.most_ranks)),
    ]


class ExportedSpeedStage:
    def __init__(self, contenders: Contenders, target: Target) -> None:
        self.contenders, self.target = contenders, target
        self.races: dict[str, tuple[Race, Race]] = {}

    def suites(self) -> list[Suite]:
        """Both sides compile for minutes, so the stage has time for one workload."""
        return [
            Suite(f"{name}.exported", 380, partial(self.race, name), by_default=name == "gpt2")
            for name in STEP_GOALS
        ]

    def race(self, workload: str, jobs: Jobs) -> Figures:
        path = jobs.folder / "model.ddpm"

        def run(mode: str, *more: str) -> list[Result]:
            arguments = arguments_for(mode, workload, path)
            command, variables = self.contenders.command(mode, *arguments, *more)
            if mode != "compile":
                variables |= self.target.variables()
            start = time.monotonic()
            return [Result.read(jobs.run(command, variables), time.monotonic() - start)]

        jobs.run(export_command(self.target.device, workload, path), EXPORTER_PATH)
        run("compile", "--steps", "2")  # It fills the peer's cache.
        steps = Race({mode: run(mode) for mode in MODES})
        starts = Race({mode: run(mode, "--steps", "1") for mode in ("whole", "compile")})
        gap = require_loss_gap(steps, workload, self.target.device)
        self.races[workload] = steps, starts
        return {
            "loss_gap": gap,
            "step_ms": {mode: steps.ms(mode) for mode in MODES},
            "peak_mib": {mode: steps.mib(mode) for mode in MODES},
            "start_seconds": {mode: runs[0].wall_seconds for mode, runs in starts.results.items()},
        }

    def print_table(self) -> None:
        if self.races:
            print_exported(self.contenders, self.races)
