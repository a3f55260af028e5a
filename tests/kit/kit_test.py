"""The kit's decisions, and how it treats suites that fail, hang or do not get their turn."""

import json
import re
import sys
import tempfile
import time
import unittest
from dataclasses import replace
from pathlib import Path
from unittest import mock

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS / "bench"))

from correctness import FOR_THREE_RANKS, RANK_SUITES, stage_one, stage_two  # noqa: E402
from jobs import Jobs, Suite  # noqa: E402
from machine import CannotStartError, Machine, require_fit  # noqa: E402
from report import Report  # noqa: E402
from run import choose, run_suites  # noqa: E402
from speed import SpeedStage  # noqa: E402
from target import Target  # noqa: E402

BUILD = {"torch": "2.11.0", "cuda": "13"}
MACHINE = Machine("2.11.0+cu130", "13.0", "2.28.9", "580", ["H100"], 16, "3.12", "2.39", [])


def shell(script: str, seconds: int = 60) -> Suite:
    return Suite("", seconds, lambda jobs: {"output": jobs.run(["sh", "-c", script])})


def first_commands(suites: list[Suite], folder: Path) -> dict[str, str]:
    commands = {}
    for suite in suites:
        jobs = mock.Mock(Jobs, folder=folder)
        jobs.run.side_effect = InterruptedError
        try:
            suite.run(jobs)
        except InterruptedError:
            commands[suite.name] = " ".join(map(str, jobs.run.call_args.args[0]))
    return commands


class Kit(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.report = Report(self.folder / "new folder", "one", {})

    def run_all(self, suites: dict[str, Suite], seconds: float = 120) -> dict[str, dict[str, str]]:
        self.report.expect(list(suites))
        run_suites(suites, self.report, time.monotonic() + seconds, self.folder)
        written = json.loads(self.report.path.read_text())
        self.assertFalse(written["passed"])
        return dict(written["suites"])

    def test_a_failure_or_a_hang_costs_only_its_own_suite(self) -> None:
        suites = self.run_all(
            {
                "fails": shell("echo root cause: rank 1; echo more; exit 3"),
                "python": shell("echo '[rank0]: torch.OutOfMemoryError: 2 GiB'; echo ==; exit 1"),
                "skips": shell("echo skipped: no namespaces; exit 77"),
                "hangs": shell("echo $$ >../pid; exec sleep 600", seconds=1),
                "raises": Suite("", 1, lambda jobs: json.loads("")),
                "passes": shell("echo hello"),
            }
        )
        self.assertEqual(self.report.failures(), ["fails", "python", "skips", "hangs", "raises"])
        self.assertEqual(suites["fails"]["reason"], "exit code 3, not 0: root cause: rank 1")
        self.assertRegex(suites["python"]["reason"], "OutOfMemoryError: 2 GiB$")
        self.assertEqual(suites["hangs"]["status"], "timed out")
        self.assertFalse(Path("/proc", (self.folder / "pid").read_text().strip()).exists())
        self.assertEqual(suites["passes"]["figures"], {"output": "hello\n"})
        self.assertIn("\nmore\n", self.report.log.read_text())

    def test_the_stage_ends_itself_and_names_what_did_not_run(self) -> None:
        suites = self.run_all({"long": shell("exec sleep 600", 600), "late": shell("true")}, 0.5)
        self.assertEqual([suite["status"] for suite in suites.values()], ["timed out", "not run"])

    def test_the_report_is_whole_while_a_suite_runs(self) -> None:
        suites = self.run_all({"a": shell("cat ../*/one.json"), "b": shell("false")})
        self.assertEqual(json.loads(suites["a"]["figures"]["output"])["failures"], ["a", "b"])

    def test_another_torch_or_no_gpu_is_refused(self) -> None:
        require_fit(MACHINE, BUILD, "cuda")
        require_fit(replace(MACHINE, gpus=[]), BUILD, "cpu")
        for machine, cause in [
            (replace(MACHINE, gpus=[]), "no GPU"),
            (replace(MACHINE, torch="2.11.1+cu130"), "needs torch 2.11.0 .* has 2.11.1"),
            (replace(MACHINE, torch="2.11.0+cu128", cuda="12.8"), "for CUDA 13"),
        ]:
            self.assertRaisesRegex(CannotStartError, cause, require_fit, machine, BUILD, "cuda")

    def test_eight_gpus_are_all_used_and_one_is_shared(self) -> None:
        eight, one = (Target(Path("kit"), "cuda", count, "") for count in (8, 1))
        self.assertIn("--nproc 8", first_commands(stage_one(eight), self.folder)["check"])
        on_eight = first_commands(stage_two(eight), self.folder)
        on_one = first_commands(stage_two(one), self.folder)
        for name in (*RANK_SUITES, "resume.sharded", "example.char_gpt"):
            ranks = 3 if name in FOR_THREE_RANKS else 8
            self.assertRegex(on_eight[name], f"^kit/bin/ddplaunch --device cuda .*nproc {ranks} ")
            self.assertIn("share_one_gpu.sh 2 kit/bin/ddplaunch --device cuda", on_one[name])
        timed = [suite for suite in SpeedStage(eight).suites() if "losses" not in suite.name]
        for command in first_commands(timed, self.folder).values():
            self.assertRegex(command, "--nproc(-per-node)? 8 ")

    def test_only_reaches_suites_that_the_stage_has_no_time_for(self) -> None:
        speed = SpeedStage(Target(Path("kit"), "cuda", 1, ""))
        suites = {f"speed/{suite.name}": suite for suite in speed.suites()}
        self.assertIn("speed/gpt2.reduce-overhead", choose(suites, []))
        self.assertNotIn("speed/resnet50.fsdp2", choose(suites, []))
        self.assertIn("speed/resnet50.fsdp2", choose(suites, ["resnet50.*"]))
        self.assertRaisesRegex(CannotStartError, "gtp2 matches none", choose, suites, ["gtp2"])

    def test_every_suite_of_on_every_rank_is_in_the_kit(self) -> None:
        files = (TESTS / "integration/on_every_rank").glob("*.cpp")
        names = {n for f in files for n in re.findall(r"^TEST\w*\((\w+)", f.read_text(), re.M)}
        only_simulated = {"Placement", "FourDevices", "Spread"}
        self.assertEqual(
            {n for n in names if not n.startswith((*RANK_SUITES, "Compiled", "TensorParallel"))},
            {*only_simulated, "AcrossNodes"},
        )


if __name__ == "__main__":
    unittest.main()
