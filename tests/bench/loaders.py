"""How fast the loader reads files, how much memory it holds, and how long training waits for it."""

import os
import statistics
import subprocess
import sys
import tempfile
from array import array
from dataclasses import replace
from functools import partial
from pathlib import Path

from contenders import Contenders, alternate, print_head, print_row
from goals import verdict

# By data_files.so's name for the format: the files, the peer, and the lead to reach.
FORMATS = {
    "tokens": ("tokens.npy", "DataLoader", 5),
    "tar": ("*.tar", "webdataset", 2),
    "arrow": ("*.parquet", "datasets", 2),
}
WORKERS = (0, 1, 2)
Figures = dict[str, float]


def read_ours(alone: Contenders, *arguments: object) -> Figures:
    trainer = str(alone.build_dir / "tests/data_files.so")
    return alone.figures_of([*alone.workload()[:-1], trainer, *map(str, arguments), "--shuffle"])


def read_peer(alone: Contenders, *arguments: object) -> Figures:
    script = str(Path(__file__).with_name("peer_data.py"))
    return alone.figures_of([sys.executable, script, *map(str, arguments)], {"HF_HUB_OFFLINE": "1"})


def compare_speeds(alone: Contenders, folder: Path, rounds: int) -> None:
    print_head("Format", "Samples/s (workers)", "Peer", "Its samples/s (workers)", "Lead", "Goal")
    for kind, (pattern, peer, goal) in FORMATS.items():
        arguments = (kind, *sorted(folder.glob(pattern)), "--workers")
        runs = {
            f"{read.__name__} {workers}": partial(read, alone, *arguments, workers)
            for read in (read_ours, read_peer)
            for workers in WORKERS
        }
        results = alternate(dict(runs), rounds)
        if len({run["samples"] for runs in results.values() for run in runs}) != 1:
            sys.exit(f"{kind}: the sides have read different numbers of samples: {results}")
        rates = {
            name: statistics.median(run["samples"] / run["seconds"] for run in runs)
            for name, runs in results.items()
        }
        ours, theirs = (
            max((rates[f"{side} {workers}"], workers) for workers in WORKERS)
            for side in ("read_ours", "read_peer")
        )
        lead = ours[0] / theirs[0]
        own_rate, peer_rate = (f"{rate:,.0f} ({workers})" for rate, workers in (ours, theirs))
        print_row(
            kind, own_rate, peer, peer_rate, f"{lead:.1f}x", verdict(f"{goal}x", lead >= goal)
        )


def weigh_shards(alone: Contenders, folder: Path) -> None:
    print_head("Format", "MiB with 16 shards", "MiB with 160")
    for kind, (pattern, _, _) in FORMATS.items():
        shard = next(folder.glob(pattern))
        links = [folder / "links" / f"{number}{shard.suffix}" for number in range(160)]
        links[0].parent.mkdir(exist_ok=True)
        for link in links:
            os.link(shard, link)
        # The pages of a mapped file count too, so both runs touch equally many.
        limit = ["--batches", "1"] if kind == "tokens" else []
        runs = (read_ours(alone, kind, *links[:count], *limit) for count in (16, 160))
        print_row(kind, *(f"{run['added_mib']:.1f}" for run in runs))


def start_a_huge_shuffle(alone: Contenders, folder: Path) -> None:
    path = folder / "sparse.bin"
    with path.open("wb") as file:
        file.truncate(2 * (10**10 + 1))
    arguments = ("tokens", path, "--sequence-length", 1, "--checkpoints", folder / "checkpoints")
    print_head("10^10 samples", "Seconds to the first batch", "MiB", "Goal")
    for name in ("a fresh start", "a resume"):
        run = read_ours(alone, *arguments, "--batches", 10)
        is_met = run["first_seconds"] < 1 and run["added_mib"] < 64
        figures = f"{run['first_seconds']:.3f}", f"{run['added_mib']:.1f}"
        print_row(name, *figures, verdict("1 s and 64 MiB", is_met))


def time_wait_for_data(contenders: Contenders, folder: Path, rounds: int) -> None:
    path = folder / "gpt2.bin"
    path.write_bytes(array("H", range(4096)).tobytes() * 16384)  # The smaller vocabulary.
    command = contenders.command("whole", "gpt2", "--tokens", str(path))
    runs = (contenders.figures_of(*command) for _ in range(rounds))
    share = statistics.median(run["share_of_data"] for run in runs)
    print(f"\ngpt2 waits for data {share:.3%} of its time. Goal: {verdict('1%', share < 0.01)}.")


def measure_loader(contenders: Contenders, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        time_wait_for_data(contenders, folder, rounds)
        if contenders.device != "cpu":  # Nothing below uses a device.
            return
        subprocess.run(
            [sys.executable, Path(__file__).with_name("write_data.py"), name], check=True
        )
        alone = replace(contenders, ranks=1)
        compare_speeds(alone, folder, rounds)
        weigh_shards(alone, folder)
        start_a_huge_shuffle(alone, folder)
