"""What a step is meant to reach, on two CPU ranks and on one GPU."""

from collections.abc import Mapping
from dataclasses import dataclass

from contenders import PEER_MODES

EAGER = ("default", "tuned")
FLOOR = ("floor",)


@dataclass(frozen=True)
class Goal:
    """`own` is at least `ratio` times as fast as all `rivals`, or takes at most so many floors."""

    workload: str
    own: str
    rivals: tuple[str, ...]
    ratio: float

    def judge(self, ms: Mapping[str, float], mib: Mapping[str, float]) -> tuple[str, str] | None:
        """Returns the figure and the verdict, unless one side has not run."""
        rivals = [mode for mode in self.rivals if mode in ms]
        if self.own not in ms or not rivals:
            return None
        rival = min(rivals, key=lambda mode: ms[mode])
        lead = ms[rival] / ms[self.own]
        if self.rivals == FLOOR:
            return f"{1 / lead:.2f} floors", verdict(f"{self.ratio} floors", 1 / lead <= self.ratio)
        figure = f"{lead:.2f}x {rival}"
        if self.own != "sharded":
            return figure, verdict(f"{self.ratio}x", lead >= self.ratio)
        memory = mib[self.own] / mib[rival]
        return (
            f"{figure}, in {memory:.2f} of its memory",
            verdict(f"{self.ratio}x in less memory", lead >= self.ratio and memory < 1),
        )


def verdict(goal: str, is_met: bool) -> str:
    return f"{goal}: {'met' if is_met else 'MISSED'}"


# By the device and the number of ranks.
GOALS = {
    ("cpu", 2): (
        Goal("mlp", "split", PEER_MODES, 3),
        Goal("wide", "split", PEER_MODES, 1.5),
        Goal("transformer", "split", PEER_MODES, 1.35),
        Goal("conv", "split", PEER_MODES, 1.1),
        Goal("transformer", "sharded", ("fsdp2",), 1.5),
        Goal("gpt2", "sharded", ("fsdp2",), 1.5),
        Goal("mlp", "split", FLOOR, 1.2),
        Goal("wide", "split", FLOOR, 1.35),
        Goal("transformer", "split", FLOOR, 1.1),
        Goal("conv", "split", FLOOR, 1.05),
    ),
    ("cuda", 1): (
        Goal("mlp", "graph", EAGER, 3),
        Goal("transformer", "graph", EAGER, 3),
        Goal("mlp", "graph", ("reduce-overhead",), 1.1),
        Goal("transformer", "graph", ("reduce-overhead",), 1.1),
        Goal("gpt2", "graph", EAGER, 1.05),
        Goal("resnet50", "graph", EAGER, 1.05),
    ),
}
