"""The stage `speed`: the benchmark's steps, ours and Python's in turn, one run each."""

import sys
from dataclasses import asdict
from functools import partial

from contenders import OWN_MODES, PEER_MODES, WORKLOADS, Contenders, Result, loss_tolerance
from jobs import Figures, Jobs, Suite, SuiteError, require, require_replays
from steps import Race, modes_on, print_races
from target import Target

# What fits into the stage's time on one GPU, where each compilation takes a minute or more.
DEFAULT_RUNS = {
    "gpt2": ("whole", "graph", "split", "sharded", "tuned", "fsdp2", "compile", "reduce-overhead"),
    "resnet50": ("whole", "graph", "tuned", "compile"),
    "mlp": ("whole", "graph", "tuned", "reduce-overhead"),
    "transformer": ("whole", "graph", "tuned", "reduce-overhead"),
}


def require_loss_gap(race: Race, workload: str, device: str) -> float:
    """The benchmark exits if the losses differ. The kit fails only that suite."""
    try:
        return race.loss_gap(loss_tolerance(workload, device))
    except SystemExit as refusal:
        raise SuiteError(str(refusal)) from None


class SpeedStage:
    def __init__(self, target: Target) -> None:
        self.target = target
        # CPU ranks share no device, so a rehearsal has an exchange to time.
        ranks = target.count if target.device == "cuda" else target.most_ranks
        self.contenders = Contenders(target.kit, ranks, target.device)
        self.races: dict[str, Race] = {}

    def suites(self) -> list[Suite]:
        suites = []
        for workload in dict.fromkeys([*DEFAULT_RUNS, *WORKLOADS]):
            usual = DEFAULT_RUNS.get(workload, ())
            for mode in dict.fromkeys([*usual, *modes_on(self.target.device)]):
                if mode in modes_on(self.target.device):
                    seconds = 180 if mode in ("compile", "reduce-overhead") else 60
                    run = partial(self.time_steps, workload, mode)
                    suites.append(
                        Suite(f"{workload}.{mode}", seconds, run, by_default=mode in usual)
                    )
            compare = partial(self.compare_losses, workload)
            suites.append(Suite(f"{workload}.losses", 0, compare, by_default=bool(usual)))
        return suites

    def time_steps(self, workload: str, mode: str, jobs: Jobs) -> Figures:
        command, variables = self.contenders.command(mode, workload)
        if command[0] != sys.executable:
            variables |= self.target.variables()
        output = jobs.run(command, variables)
        require_replays(output)
        result = Result.read(output, wall_seconds=0)
        race = self.races.setdefault(workload, Race({}))
        race.results[mode] = [result]
        figures = {key: value for key, value in asdict(result).items() if key != "wall_seconds"}
        # As text, since JSON has no NaN.
        figures["losses"] = " ".join(f"{loss:.5f}" for loss in result.losses[:30])
        rate = race.items_per_second(mode)
        return {"ranks": self.contenders.ranks, "items_per_second": rate, **figures}

    def compare_losses(self, workload: str, _jobs: Jobs) -> Figures:
        race = self.races.get(workload, Race({}))
        sides = (race.results.keys() & modes for modes in (OWN_MODES, PEER_MODES))
        require(all(sides), "it needs a run of ours and a run of the peer's")
        gap = require_loss_gap(race, workload, self.target.device)
        leads = {mode: race.lead(mode) for mode in OWN_MODES if mode in race.results}
        return {"loss_gap": gap, "best_peer": race.best_peer(), "times_as_fast": leads}

    def print_tables(self, gpu: str | None) -> None:
        if self.races:
            print_races(self.races, self.contenders.ranks, gpu)
