"""A training step in each of our modes, beside each of the peer's and the floor."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from contenders import (
    MIXED_PRECISION_WORKLOADS,
    OWN_MODES,
    PEER_MODES,
    Contenders,
    Result,
    alternate,
    loss_tolerance,
    print_head,
    print_row,
    require_same_losses,
)
from goals import GOALS
from peak_flops import share_of_peak

TITLES = {"whole": "DDP", "split": "ZeRO-2", "sharded": "FSDP", "graph": "Graph", "floor": "Floor"}


@dataclass(frozen=True)
class Race:
    """One workload's results, by mode. Some modes may be missing."""

    results: dict[str, list[Result]]

    def ms(self, name: str) -> float:
        return statistics.median(result.step_ms for result in self.results[name])

    def mib(self, name: str) -> float:
        return statistics.median(result.peak_mib for result in self.results[name])

    def items_per_second(self, name: str) -> float:
        return 1e3 * self.results[name][0].items / self.ms(name)

    def best_peer(self) -> str:
        return min((mode for mode in PEER_MODES if mode in self.results), key=self.ms)

    def lead(self, name: str) -> float:
        return self.ms(self.best_peer()) / self.ms(name)

    def ratio_with_range(self, name: str, peer: str) -> str:
        if name not in self.results or peer not in self.results:
            return "-"
        pairs = zip(self.results[name], self.results[peer], strict=True)
        by_round = [theirs.step_ms / ours.step_ms for ours, theirs in pairs]
        spread = f" ({min(by_round):.2f} to {max(by_round):.2f})" if len(by_round) > 1 else ""
        return f"{self.ms(peer) / self.ms(name):.2f}x{spread}"

    def loss_gap(self, tolerance: float) -> float:
        """Exits unless every mode of ours has had the losses of every mode of the peer's."""
        return max(
            require_same_losses(ours, peer, f"{own} against {mode}", tolerance)
            for own in OWN_MODES.keys() & self.results
            for mode in self.results.keys() & PEER_MODES
            for ours, peer in zip(self.results[own], self.results[mode], strict=True)
        )


def race(
    contenders: Contenders, arguments: Sequence[str], names: Sequence[str], rounds: int
) -> Race:
    runs: dict[str, Callable[[], Result]] = {
        name: partial(contenders.run, name, *arguments) for name in names
    }
    return Race(alternate(runs, rounds))


def modes_on(device: str) -> list[str]:
    """The closest rivals are neighbours, as the machine's speed drifts."""
    graphs = ["reduce-overhead", "graph"] if device == "cuda" else []
    ours = ["sharded", "floor", "whole", "split"]
    return ["fsdp2", *ours, "compile", *graphs, "tuned", "zero", "default"]


def rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def print_figures(
    title: str, races: Mapping[str, Race], cell: Callable[[str, Race, str], str]
) -> None:
    modes = [*OWN_MODES, *PEER_MODES, "floor"]
    modes = [mode for mode in modes if any(mode in one.results for one in races.values())]
    print_head(title, *(TITLES.get(mode, f"Peer {mode}") for mode in modes))
    for name, one in races.items():
        print_row(name, *(cell(name, one, m) if m in one.results else "-" for m in modes))


def print_races(races: Mapping[str, Race], ranks: int, gpu: str | None) -> None:
    print_figures("A step, ms", races, lambda _, one, mode: rounded(one.ms(mode)))
    print_figures(
        "Samples a second (gpt2: tokens)",
        races,
        lambda _, one, mode: rounded(one.items_per_second(mode)),
    )
    print_figures("Peak MiB a rank", races, lambda _, one, mode: f"{one.mib(mode):.0f}")
    real_size = {name: races[name] for name in MIXED_PRECISION_WORKLOADS if name in races}
    if gpu and real_size:

        def share(name: str, one: Race, mode: str) -> str:
            found = share_of_peak(name, one.items_per_second(mode) / ranks, gpu)
            return "unknown" if found is None else f"{found:.1%}"

        print_figures(f"Share of the bfloat16 peak of {gpu}", real_size, share)

    print_head("Times as fast", "The peer's best", "DDP", "ZeRO-2", "FSDP against FSDP2")
    for name, one in races.items():
        if one.results.keys() & PEER_MODES:
            best = one.best_peer()
            leads = [one.ratio_with_range(mode, best) for mode in ("whole", "split")]
            print_row(name, best, *leads, one.ratio_with_range("sharded", "fsdp2"))
    print_goals(races, "cuda" if gpu else "cpu", ranks)


def print_goals(races: Mapping[str, Race], device: str, ranks: int) -> None:
    rows = []
    for goal in GOALS.get((device, ranks), ()):
        one = races.get(goal.workload, Race({}))
        ms, mib = ({mode: read(mode) for mode in one.results} for read in (one.ms, one.mib))
        if judged := goal.judge(ms, mib):
            rows.append((f"{goal.workload}, {TITLES[goal.own]}", *judged))
    if rows:
        print_head("Goals", "Measured", "Goal")
    for row in rows:
        print_row(*row)


def measure_steps(
    contenders: Contenders, workloads: Sequence[str], rounds: int, gpu: str | None
) -> None:
    modes = modes_on(contenders.device)
    races = {workload: race(contenders, [workload], modes, rounds) for workload in workloads}
    print_races(races, contenders.ranks, gpu)
    print_head("Checks", "Largest loss gap")
    for name, one in races.items():
        print_row(name, f"{one.loss_gap(loss_tolerance(name, contenders.device)):.0e}")
