"""Tests ddplaunch on this machine's GPUs, and writes STAGE.log and STAGE.json. It needs no network.

one             ddplaunch check, every suite on one rank, the examples and the profiler.
two             Kill and resume, and every suite on all GPUs. With one GPU, two ranks share it.
speed           Training steps beside Python's DistributedDataParallel, torch.compile and FSDP2.
exported        Exports models with ddplaunch.export, and trains them on one rank and on all.
exported-speed  Steps of exported models, and the time to the first, beside torch.compile.
all             All stages, one after another. Each ends within 7 minutes.
"""

import argparse
import io
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from correctness import stage_one, stage_two
from exported_stages import ExportedSpeedStage, stage_exported
from jobs import GRACE_SECONDS, Jobs, Suite, SuiteError, TimeLimitError
from machine import CannotStartError, Machine, probe, require_fit
from report import Report
from speed import SpeedStage
from target import Target

KIT = Path(__file__).parents[3]
STAGES = ("one", "two", "speed", "exported", "exported-speed")
# Of 7 minutes, this leaves time to unpack, to stop the last job and to print the tables.
STAGE_SECONDS = 400 - 2 * GRACE_SECONDS
# These would make a job of the kit a part of the job that the kit itself runs in.
STEERING_PREFIXES = ("DDPLAUNCH_", "PET_", "SLURM_", "OMPI_", "PMI_", "GTEST_")


def choose(suites: Mapping[str, Suite], patterns: list[str]) -> dict[str, Suite]:
    if not patterns:
        return {name: suite for name, suite in suites.items() if suite.by_default}
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in suites if fnmatch(name, pattern) or fnmatch(name, f"*/{pattern}")}
        if not found:
            raise CannotStartError(f"--only {pattern} matches none of: {', '.join(suites)}")
        chosen |= found
    return {name: suite for name, suite in suites.items() if name in chosen}


def run_suites(suites: Mapping[str, Suite], report: Report, deadline: float, scratch: Path) -> None:
    variables = {k: v for k, v in os.environ.items() if not k.startswith(STEERING_PREFIXES)}
    variables |= {
        "DDPLAUNCH_STATE_DIR": str(scratch),
        "TMPDIR": str(scratch),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
    }
    for name, suite in suites.items():
        start = time.monotonic()
        if start >= deadline and suite.seconds > 0:
            report.record(name, "not run", 0, "the stage's time is over. Run it with --only")
            continue
        # A job that hangs is then ended by ddplaunch, which puts the rank's stack into the log.
        variables["DDPLAUNCH_HANG_TIMEOUT"] = f"{max(20, suite.seconds // 2)}s"
        folder = Path(tempfile.mkdtemp(dir=scratch))
        jobs = Jobs(report.log, folder, min(deadline, start + suite.seconds), variables)
        try:
            figures = suite.run(jobs)
        except Exception as error:  # No suite's trouble may cost the rest.
            status = "timed out" if isinstance(error, TimeLimitError) else "failed"
            reason = str(error) if isinstance(error, SuiteError) else repr(error)
            report.record(name, status, time.monotonic() - start, reason)
        else:
            report.record(name, "passed", time.monotonic() - start, figures=figures)


def run_stages(args: argparse.Namespace, machine: Machine, report: Report, start: float) -> None:
    gpus = machine.gpus if args.device == "cuda" else []
    inherited = os.environ.get("LD_LIBRARY_PATH")  # It may lead to the driver.
    folders = [str(KIT / "lib"), *machine.library_dirs, *([inherited] if inherited else [])]
    target = Target(KIT, args.device, len(gpus) or args.cpu_ranks, ":".join(folders))
    speed = SpeedStage(target)
    exported_speed = ExportedSpeedStage(speed.contenders, target)
    plans = {
        "one": stage_one(target),
        "two": stage_two(target),
        "speed": speed.suites(),
        "exported": stage_exported(target),
        "exported-speed": exported_speed.suites(),
    }
    stages = STAGES if args.stage == "all" else [args.stage]
    suites = choose({f"{s}/{suite.name}": suite for s in stages for suite in plans[s]}, args.only)
    left_out = [name for name, suite in suites.items() if suite.min_gpus > len(gpus)]
    report.facts["needs_more_gpus"] = left_out
    due = {name: suite for name, suite in suites.items() if name not in left_out or args.only}
    report.expect(list(due))
    report.record("machine", "passed", time.monotonic() - start)
    if left_out:
        report.say(f"These need more GPUs: {', '.join(left_out)}")

    for stage in stages:
        with tempfile.TemporaryDirectory(prefix="kit-", ignore_cleanup_errors=True) as scratch:
            own = {name: suite for name, suite in due.items() if name.startswith(f"{stage}/")}
            run_suites(own, report, start + STAGE_SECONDS, Path(scratch))
        start = time.monotonic()
    with redirect_stdout(io.StringIO()) as tables:
        speed.print_tables(gpus[0] if gpus else None)
        exported_speed.print_table()
    report.facts["tables"] = tables.getvalue().strip().splitlines()
    report.say(tables.getvalue())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu-kit", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["run"])
    parser.add_argument("stage", choices=[*STAGES, "all"])
    parser.add_argument("--out", type=Path, required=True, help="the folder for the two files")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="SUITE", help="as in Precision or 'resnet50.*'"
    )
    parser.add_argument(
        "--cpu-ranks",
        type=int,
        choices=range(1, 17),
        default=1,
        metavar="N",
        help="with --device cpu, run the jobs that N GPUs would get (default: 1)",
    )
    return parser.parse_args()


def main() -> int:
    start = time.monotonic()
    args = parse_arguments()
    # As an exception, a signal also stops the job that is running.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    build = json.loads((KIT / "build.json").read_text())
    facts = {"stage": args.stage, "device": args.device, "only": args.only, "build": build}
    try:
        report = Report(args.out, args.stage, facts)
    except OSError as error:
        sys.exit(f"gpu-kit: cannot write into {args.out}: {error.strerror}. Choose another --out.")
    report.expect(["machine"])
    try:
        machine = probe()
        report.facts["machine"] = {k: v for k, v in asdict(machine).items() if k != "library_dirs"}
        report.say(f"{build['version']}, commit {build['commit']}\n{report.facts['machine']}")
        require_fit(machine, build, args.device)
        run_stages(args, machine, report, start)
    except CannotStartError as error:
        report.record("machine", "failed", time.monotonic() - start, str(error))
    report.facts["seconds"] = round(time.monotonic() - start)
    report.write()
    failures = report.failures()
    if failures:
        report.say(f"Not passed: {', '.join(failures)}")
    report.say(f"{len(report.suites) - len(failures)} passed, {len(failures)} failed")
    print(f"See {report.path} and {report.log}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
