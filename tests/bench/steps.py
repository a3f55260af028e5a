"""A training step in each of our modes, beside each of the peer's and the floor."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from contenders import Contenders, Result, alternate, print_head, print_row, require_same_losses

OWN_MODES = {"whole": "default", "split": "split", "sharded": "sharded"}
PEER_MODES = ("default", "tuned", "zero")
# How many times as fast as the peer's best mode a step is meant to be.
GOALS = {
    "whole": {"mlp": 1.8, "wide": 1.1, "transformer": 1.1, "conv": 1.0},
    "split": {"mlp": 2.5, "wide": 1.5, "transformer": 1.25, "conv": 1.05},
}
AIMS_IN_FLOORS = {"mlp": 1.2, "wide": 1.2, "transformer": 1.1, "conv": 1.02}


@dataclass(frozen=True)
class Race:
    results: dict[str, list[Result]]

    def ms(self, name: str) -> float:
        return statistics.median(result.step_ms for result in self.results[name])

    def mib(self, name: str) -> float:
        return statistics.median(result.peak_mib for result in self.results[name])

    def best_peer(self) -> str:
        return min((mode for mode in PEER_MODES if mode in self.results), key=self.ms)

    def lead(self, name: str) -> float:
        return self.ms(self.best_peer()) / self.ms(name)

    def lead_with_range(self, name: str) -> str:
        pairs = zip(self.results[name], self.results[self.best_peer()], strict=True)
        by_round = [peer.step_ms / ours.step_ms for ours, peer in pairs]
        return f"{self.lead(name):.2f}x ({min(by_round):.2f} to {max(by_round):.2f})"

    def loss_gap(self) -> float:
        """Exits unless every mode of ours has had the losses of every mode of the peer's."""
        return max(
            require_same_losses(ours, peer, f"{own} against {mode}")
            for own in OWN_MODES.keys() & self.results
            for mode in self.results.keys() & PEER_MODES
            for ours, peer in zip(self.results[own], self.results[mode], strict=True)
        )


def race(
    contenders: Contenders, arguments: Sequence[str], names: Sequence[str], rounds: int
) -> Race:
    runs: dict[str, Callable[[], Result]] = {}
    for name in names:
        if name in PEER_MODES:
            runs[name] = partial(contenders.peer, *arguments, mode=name)
        else:
            runs[name] = partial(contenders.ours, *arguments, "--mode", OWN_MODES.get(name, name))
    return Race(alternate(runs, rounds))


def measure_steps(contenders: Contenders, workloads: Sequence[str], rounds: int) -> None:
    # The closest rivals run next to each other, as the machine's speed drifts.
    names = ["sharded", "whole", "floor", "split", "tuned", "zero", "default"]
    races = {workload: race(contenders, [workload], names, rounds) for workload in workloads}
    columns = [*OWN_MODES, *PEER_MODES, "floor"]
    titles = [f"Peer {name}" if name in PEER_MODES else name.capitalize() for name in columns]

    print_head("A step, ms", *titles, "Loss gap")
    for workload, one in races.items():
        print_row(workload, *(f"{one.ms(name):.3g}" for name in columns), f"{one.loss_gap():.0e}")

    print_head("Against the peer's best", "Split", "Goal", "In floors", "Aim", "Whole", "Goal")
    for workload, one in races.items():
        floors, aim = one.ms("split") / one.ms("floor"), AIMS_IN_FLOORS[workload]
        print_row(
            workload,
            one.lead_with_range("split"),
            contenders.verdict(GOALS["split"][workload], one.lead("split")),
            f"{floors:.2f}",
            f"{aim} {'met' if floors <= aim else 'MISSED'}" if contenders.has_goals() else "none",
            one.lead_with_range("whole"),
            contenders.verdict(GOALS["whole"][workload], one.lead("whole")),
        )

    print_head("Peak MiB a rank", *titles)
    for workload, one in races.items():
        print_row(workload, *(f"{one.mib(name):.0f}" for name in columns))
