"""What a save costs in time, and a restore in memory."""

import statistics
import tempfile

from contenders import Contenders, print_row

PAUSE_GOAL = 1 / 4
SLACK_MIB = 64


def measure_checkpoints(contenders: Contenders, rounds: int) -> None:
    runs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=contenders.build_dir) as directory:
            runs.append(contenders.figures("save", "--directory", directory))
    ms = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    print(f"\ntorch::save of wide and its optimizer takes {ms['torch_save_ms']:.0f} ms.\n")
    print_row("Case", "Result", "Goal")
    print("|---|---|---|")
    for case, name in [("A save's pause", "pause_ms"), ("The first save's", "first_pause_ms")]:
        share = ms[name] / ms["torch_save_ms"]
        verdict = "met" if share <= PAUSE_GOAL else "MISSED"
        print_row(case, f"{ms[name]:.0f} ms, {share:.2f} of that", f"{PAUSE_GOAL} {verdict}")
    print_row("What the write then takes from the steps", f"{ms['drag_ms']:.0f} ms", "none")

    for simulated in (False, True) if contenders.device == "cpu" else (False,):
        for megabytes in (100, 1000):
            measure_restore(contenders, megabytes, simulated)


def measure_restore(contenders: Contenders, megabytes: int, simulated: bool) -> None:
    with tempfile.TemporaryDirectory(dir=contenders.build_dir) as directory:
        arguments = ("restore", "--directory", directory, "--megabytes", str(megabytes))
        contenders.figures(*arguments, simulated=simulated)
        figures = contenders.figures(*arguments, simulated=simulated)
    limit = figures["largest_mib"] + SLACK_MIB
    print_row(
        f"Host memory to restore {megabytes} MB" + " to simulated devices" * simulated,
        f"{figures['extra_mib']:.0f} MiB",
        f"{limit:.0f} MiB {'met' if figures['extra_mib'] < limit else 'MISSED'}",
    )
