"""The stages `one` and `two`: right values on one rank, and then on several."""

import json
import random
import re
import struct
from functools import partial

from jobs import Figures, Jobs, Suite, require, require_replays
from target import Target

# The suites of on_every_rank, with the least proven first. Modes is last as it is the longest.
RANK_SUITES = (
    "Groups",
    "Captured",
    "OnDevice",
    "Recompute",
    "Losses",
    "NonFinite",
    "State",
    "Batches",
    "RandomLoops",
    "StoredModel",
    "Checkpoints",
    "Weights",
    "FineTuning",
    "Precision",
    "Sequences",
    "Context",
    "Collectives",
    "Gradients",
    "Graphs",
    "Models",
    "Optimizers",
    "Loader",
    "Sampling",
    "Streams",
    "Scatter",
    "SyncBatchNorm",
    "Sharded",
    "Modes",
)
# Their batches and layers are too small to give each of many ranks a part.
FOR_THREE_RANKS = {
    "Batches",
    "Checkpoints",
    "Loader",
    "Modes",
    "OnDevice",
    "Precision",
    "Sampling",
    "Scatter",
    "Streams",
}


def numbers_after(label: str, output: str) -> list[float]:
    found = [float(number) for number in re.findall(rf"{label} +(\d[\d.e-]*|-?nan)", output)]
    require(bool(found), f"it has printed no '{label}'")
    return found


def check(target: Target, jobs: Jobs) -> Figures:
    flags = ["--device", target.device, "--nproc", str(target.count), "--json"]
    output = jobs.run([target.kit / "bin/ddplaunch", "check", *flags], target.variables())
    report: Figures = json.loads(next(line for line in output.splitlines() if line[:1] == "{"))
    return report


def on_every_rank(target: Target, name: str, ranks: int, jobs: Jobs, mesh: str = "") -> Figures:
    """`mesh` is REPLICATE,TENSOR."""
    trainer = target.kit / "tests/on_every_rank.so"
    flags = [f"--gtest_filter={name}*", *([f"--mesh={mesh}"] if mesh else [])]
    output = target.launch(jobs, ranks, trainer, *flags)
    require("SKIPPED" not in output, "a test was skipped")
    return {"ranks": ranks, "tests": int(numbers_after(r"PASSED  \]", output)[0])}


def require_falling_loss(output: str) -> Figures:
    first, *_, last = numbers_after("loss", output)
    require(last < first / 4, f"the loss has only gone from {first} to {last}")
    return {"first_loss": first, "last_loss": last}


def minimal(target: Target, ranks: int, jobs: Jobs) -> Figures:
    trainer = target.kit / "examples/minimal.so"
    return require_falling_loss(target.launch(jobs, ranks, "--log-every", "32", trainer))


def char_gpt(target: Target, ranks: int, flags: list[str], jobs: Jobs) -> Figures:
    """An epoch's last batch has one sample, so all ranks but one get a dummy batch."""
    batch = max(8, ranks)
    (jobs.folder / "text").write_text(("to be, or not to be\n" * batch)[: 64 + 4 * batch + 1])
    shape = ["--context", "64", "--width", "128", "--layers", "1", "--batch", str(batch)]
    trainer = [str(target.kit / "examples/char_gpt.so"), "text", "--steps", "80", "--sample", "20"]
    output = target.launch(jobs, ranks, "--log-every", "10", *trainer, *shape, *flags)
    require_replays(output)
    return require_falling_loss(output)


def reaches(target: Target, example: str, label: str, least: float, jobs: Jobs) -> Figures:
    figure = numbers_after(label, target.launch(jobs, 1, target.kit / f"examples/{example}.so"))[-1]
    require(figure >= least, f"'{label}' is {figure}, and should be at least {least}")
    return {label.rstrip(":"): figure}


def fashion_mnist(target: Target, jobs: Jobs) -> Figures:
    """On noisy images whose class is the height of a bright stripe."""
    draws = random.Random(0)
    for split, count in (("train", 642), ("t10k", 148)):
        labels = bytes(draws.randrange(10) for _ in range(count))
        pixels = bytes(
            draws.randrange(100) + 150 * (pixel // 56 == label)
            for label in labels
            for pixel in range(28 * 28)
        )
        images_header = struct.pack(">4I", 0x803, count, 28, 28)
        (jobs.folder / f"{split}-images-idx3-ubyte").write_bytes(images_header + pixels)
        labels_header = struct.pack(">2I", 0x801, count)
        (jobs.folder / f"{split}-labels-idx1-ubyte").write_bytes(labels_header + labels)
    trainer = target.kit / "examples/fashion_mnist.so"
    output = target.launch(jobs, 1, trainer, "--data", ".", "--batch", "49")
    accuracy = numbers_after("test accuracy", output)[-1]
    require(accuracy > 0.9, f"the test accuracy is only {accuracy}")
    return {"accuracy": accuracy}


def profile(target: Target, jobs: Jobs) -> Figures:
    target.launch(jobs, 1, "--profile", "2", "--max-steps", "8", target.kit / "examples/minimal.so")
    events = json.loads((jobs.folder / "profile-4-5.json").read_text())["traceEvents"]
    rows = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    require(any("addmm" in event["name"] for event in events), "the profile has no operators")
    has_streams = any("stream" in row for row in rows)
    require(has_streams or target.device == "cpu", f"the profile has no GPU stream: {rows}")
    return {"events": len(events), "rows": rows}


def kill_and_resume(target: Target, mode: str, jobs: Jobs) -> None:
    def train(folder: str, *wishes: str, code: int = 0, flags: tuple[str, ...] = ()) -> str:
        scenario = [str(target.kit / "tests/scenarios.so"), "resumable", f"dir={folder}", mode]
        batch = f"batch={max(12, target.most_ranks)}"
        return target.launch(
            jobs, target.most_ranks, "--deterministic", *flags, *scenario, batch, *wishes, code=code
        )

    def checksums(folder: str) -> object:
        newest = max((jobs.folder / folder).glob("step-*"))
        return newest.name, json.loads((newest / "manifest.json").read_text())["files"]

    train("unbroken")
    train("killed", "every=5", "die=7", code=128 + 9)
    require("after step 5." in train("killed"), "the second run has not resumed after step 5")
    require(checksums("killed") == checksums("unbroken"), "the resumed run ends with other bits")
    at_every_step = ("--max-restarts=1", "--snapshot-percent=100")
    output = train("restarted", "every=5", "die=8", flags=at_every_step)
    require("in memory, after step 8." in output, "the restart has not resumed from a snapshot")
    require(checksums("restarted") == checksums("unbroken"), "a snapshot gives other bits")


def place_on_gpus(target: Target, flags: list[str], scenario: str, jobs: Jobs) -> None:
    target.launch(jobs, 1, *flags, target.kit / "tests/scenarios.so", scenario)


def rank_suites(target: Target, ranks: int) -> list[Suite]:
    # Ranks that share a GPU wait for each other's time slices in every collective.
    seconds = 120 if ranks > 1 else 60
    used = {name: min(ranks, 3) if name in FOR_THREE_RANKS else ranks for name in RANK_SUITES}
    return [Suite(name, seconds, partial(on_every_rank, target, name, used[name])) for name in used]


def mesh_suites(target: Target, ranks: int) -> list[Suite]:
    """With four ranks or more, each of them has two axes."""
    used = 4 if ranks >= 4 else 2
    layers = partial(on_every_rank, target, "TensorParallel", used)
    return [
        Suite("mesh.tensor", 120, partial(layers, mesh="1,2")),
        Suite("mesh.hybrid", 120, partial(layers, mesh="2,1")),
        Suite("example.tensor", 60, partial(char_gpt, target, used, ["--tensor=2", "--graph"])),
    ]


def stage_one(target: Target) -> list[Suite]:
    def example(name: str, label: str, least: float) -> Suite:
        return Suite(f"example.{name}", 60, partial(reaches, target, name, label, least))

    return [
        Suite("check", 90, partial(check, target)),
        *rank_suites(target, 1),
        Suite("example.minimal", 30, partial(minimal, target, 1)),
        Suite("example.char_gpt", 45, partial(char_gpt, target, 1, ["--bfloat16"])),
        Suite("example.graph", 45, partial(char_gpt, target, 1, ["--bfloat16", "--graph"])),
        Suite("example.fashion_mnist", 60, partial(fashion_mnist, target)),
        example("starter", "accuracy", 0.9),
        example("gan", "clusters found:", 5),
        example("cart_pole", "moves a game:", 100),
        Suite("profile", 45, partial(profile, target)),
    ]


def stage_two(target: Target) -> list[Suite]:
    ranks = target.most_ranks
    large_model = ["--bfloat16", "--shard", "--recompute"]
    second_gpu = partial(place_on_gpus, target, ["--devices", "1"], "train_on_device")
    spread = partial(place_on_gpus, target, ["--gpus-per-rank", "2"], "train_spread_out")
    return [
        *mesh_suites(target, ranks),
        *(
            Suite(f"resume.{mode}", 90, partial(kill_and_resume, target, mode))
            for mode in ("whole", "split", "sharded")
        ),
        Suite("example.char_gpt", 60, partial(char_gpt, target, ranks, large_model)),
        Suite("example.graph", 60, partial(char_gpt, target, ranks, ["--shard", "--graph"])),
        Suite("gpu_0_is_left_alone", 30, second_gpu, min_gpus=2),
        Suite("spread_model", 30, spread, min_gpus=2),
        *rank_suites(target, ranks),
    ]
