"""What a run shows: on a terminal, in a log, in TensorBoard and in a profile."""

import fcntl
import json
import math
import os
import pty
import re
import select
import struct
import subprocess
import sys
import tempfile
import termios
import unittest
from pathlib import Path
from typing import Any

import pyte
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

BUILD_DIR = Path(sys.argv.pop(1))
DEADLINE_SECONDS = 120
LIVE_LINE = r"^epoch 2/3  \[(=+) +\]  50%  step 6  \S+ samples/s  \S+ left  loss 0.5$"


class Terminal:
    """A job on an emulated terminal."""

    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self.screen = pyte.Screen(120, 40)
        self.stream = pyte.ByteStream(self.screen)
        self.written = b""
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            os.execvpe(command[0], command, variables)
        self.resize(120)

    def resize(self, columns: int) -> None:
        self.screen.resize(columns=columns)
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))

    def lines(self) -> list[str]:
        return [line.rstrip() for line in self.screen.display if line.strip()]

    def read(self) -> bool:
        assert select.select([self.fd], [], [], DEADLINE_SECONDS)[0], self.lines()
        try:
            data = os.read(self.fd, 65536)
        except OSError:  # Every writer has ended.
            return False
        self.written += data
        self.stream.feed(data)
        return True

    def await_text(self, pattern: str) -> None:
        while not re.search(pattern, "\n".join(self.lines()), re.MULTILINE):
            assert self.read(), self.lines()

    def finish(self) -> int:
        while self.read():
            pass
        os.close(self.fd)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class JobTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.pipe = self.folder / "orders"
        os.mkfifo(self.pipe)
        self.orders = self.enterContext(open(self.pipe, "r+b", buffering=0))
        kept = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
        self.variables = kept | {"TERM": "xterm", "DDPLAUNCH_STATE_DIR": str(self.folder)}

    def command(self, flags: str, *arguments: object) -> list[str]:
        launcher = [BUILD_DIR / "bin/ddplaunch", "--nproc", 2, "--device", "cpu", *flags.split()]
        return [str(word) for word in (*launcher, BUILD_DIR / "tests/scenarios.so", *arguments)]

    def run_job(self, flags: str, *arguments: object, code: int = 0) -> str:
        done = subprocess.run(
            self.command(flags, *arguments),
            env=self.variables,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=DEADLINE_SECONDS,
        )
        self.assertEqual(done.returncode, code, done.stdout)
        return done.stdout


class OnATerminal(JobTest):
    def watch(self, shell: str = 'exec "$@"', flags: str = "", **variables: str) -> Terminal:
        command = ["/bin/bash", "-c", shell, "bash", *self.command(flags, "watched", self.pipe)]
        return Terminal(command, self.variables | variables)

    def test_one_line_stays_below_the_output_and_goes_at_the_end(self) -> None:
        terminal = self.watch()
        terminal.await_text(LIVE_LINE)
        self.assertIn(b"\x1b[32m", terminal.written)
        self.orders.write(b"hello\n")
        terminal.await_text("^hello\n" + LIVE_LINE)
        self.assertEqual(len(terminal.lines()), 2, terminal.lines())
        terminal.resize(30)
        terminal.await_text(r"^hello\nepoch 2/3  50%  \S+ left$")
        terminal.resize(120)
        self.orders.write(b"go\n")
        self.assertEqual(terminal.finish(), 0)
        self.assertEqual(terminal.lines()[0], "hello")
        self.assertIn("step 12  loss 0.5", terminal.lines())
        self.assertNotIn("epoch", "".join(terminal.lines()))

    def test_a_failure_keeps_the_line_above_its_cause_and_no_color_is_respected(self) -> None:
        terminal = self.watch(NO_COLOR="1")
        terminal.await_text(LIVE_LINE)
        self.orders.write(b"fail\n")
        self.assertEqual(terminal.finish(), 1)
        self.assertRegex(terminal.lines()[0], LIVE_LINE)
        self.assertRegex(terminal.lines()[1], "^root cause: rank 1 .* told to fail")
        self.assertNotRegex(terminal.written, rb"\x1b\[\d*m")

    def test_there_are_no_escape_codes_where_they_would_do_harm(self) -> None:
        for how in (
            {"CI": "true"},
            {"TERM": "dumb"},
            {"flags": "--progress off"},
            {"shell": '"$@" | /bin/cat'},
            {"shell": 'set -m; "$@" & wait'},
        ):
            terminal = self.watch(**how)
            terminal.await_text("^step 1  loss 0.5")  # A live line takes the place of this one.
            self.orders.write(b"go\n")
            self.assertEqual(terminal.finish(), 0)
            self.assertNotIn(b"\x1b", terminal.written)


class InALog(JobTest):
    def test_a_plain_line_comes_now_and_then(self) -> None:
        command = self.command("", "watched", self.pipe)
        with subprocess.Popen(command, env=self.variables, stderr=subprocess.PIPE) as job:
            assert job.stderr
            line = job.stderr.readline()
            self.orders.write(b"go\n")
            self.assertNotIn(b"\x1b", line + job.stderr.read())
        self.assertRegex(line, rb"^ddplaunch: epoch 2/3  50%  step 6  \S+ samples/s  \S+ left\n")

    def test_the_summary_says_where_each_ranks_time_went(self) -> None:
        head, *rows = self.run_job("", "spend_time", "saves").splitlines()[-3:]
        self.assertEqual(head.split()[-5:], ["set-up", "data", "compute", "waiting", "saving"])
        # Only from below, as a busy machine makes each of them longer.
        for row, least in zip(rows, ([2, 6, 4, 0, 3], [2, 0, 4, 1, 3]), strict=True):
            for cell, tenths in zip(row.split()[-5:], least, strict=True):
                self.assertGreaterEqual(float(cell.rstrip("s")), tenths / 10, row)


class InFiles(JobTest):
    def lines(self) -> list[dict[str, Any]]:
        text = (self.folder / "logs/metrics.jsonl").read_text().removeprefix('{"torn\n')
        return [json.loads(line, parse_constant=self.fail) for line in text.splitlines()]

    def plotted(self, name: str) -> dict[int, float]:
        reader = EventAccumulator(str(self.folder / "logs"), tensor_size_guidance={"scalars": 0})
        events = reader.Reload().Tensors(name)
        self.assertEqual(len(events), len({event.step for event in events}))
        return {event.step: make_ndarray(event.tensor_proto).item() for event in events}

    def test_metrics_go_on_across_a_restart_and_a_second_launch(self) -> None:
        (self.folder / "logs").mkdir()
        (self.folder / "logs/metrics.jsonl").write_text('{"torn')
        flags = "--log-dir logs --log-every 1 --max-restarts 1 --snapshot-percent 0 --max-steps"
        self.run_job(f"{flags} 7", "log_across_a_restart", "saves")
        self.run_job(f"{flags} 8", "log_across_a_restart", "saves")

        steps = [(line["attempt"], line["step"]) for line in self.lines()]
        self.assertEqual(steps[4:], [(0, 5), (0, 6), (1, 5), (1, 6), (1, 7), (0, 8)])
        self.assertEqual(self.plotted("attempt"), {1: 0, 2: 0, 3: 0, 4: 0, 5: 1, 6: 1, 7: 1, 8: 0})
        odd_names = ['val/größe "{}" $(x)', "two\nlines", r'"\xff"']
        self.assertEqual(
            self.lines()[0]["metrics"],
            {"attempt": 0, "rank": 0.5, "far": "-Infinity"} | dict.fromkeys(odd_names, "NaN"),
        )
        self.assertEqual(self.plotted("far")[8], -math.inf)
        for name in odd_names:
            self.assertTrue(math.isnan(self.plotted(name)[8]))

    def test_a_full_disk_costs_one_warning(self) -> None:
        (self.folder / "logs").mkdir()
        (self.folder / "logs/metrics.jsonl").symlink_to("/dev/full")
        output = self.run_job("--log-dir logs --log-every 1", "watched")
        self.assertEqual(output.count("cannot write metrics"), 1, output)
        self.assertEqual(len(self.plotted("loss")), 12)

    def profiled(self, file: str) -> dict[str, set[str]]:
        events = json.loads((self.folder / file).read_text())["traceEvents"]
        ranks = {e["pid"]: e["args"]["name"][:6] for e in events if e["name"] == "process_name"}
        names: dict[str, set[str]] = {rank: set() for rank in ranks.values()}
        steps = [event for event in events if event["name"].startswith("step ")]
        start, end = min(e["ts"] for e in steps), max(e["ts"] + e["dur"] for e in steps)
        for event in events:
            if event["ph"] == "X" and start <= event["ts"] <= end:
                names[ranks[event["pid"]]].add(event["name"])
        return names

    def test_a_profile_has_the_steps_and_operators_of_all_ranks(self) -> None:
        for flags, file, steps in (
            ("--profile 2", "profile-4-5.json", (4, 5)),
            ("--profile 1-1 --log-dir logs", "logs/profile-1-1.json", (1,)),
            ("--profile 11-20", "profile-11-12.json", (11, 12)),
        ):
            self.assertIn(file, self.run_job(flags, "watched"))
            ranks = self.profiled(file)
            self.assertEqual(set(ranks), {"rank 0", "rank 1"})
            for names in ranks.values():
                shown = {name for name in names if name.startswith("step ")}
                self.assertEqual(shown, {f"step {step}" for step in steps})
                self.assertLessEqual({"aten::addmm", "ctx.backward"}, names)
                self.assertIn("backward's all_reduce of 3 x Float", names)
        self.assertIn("there is no profile", self.run_job("--profile 50-51", "watched"))
        self.assertIn("from 1 to 1000", self.run_job("--profile 5000", "watched", code=2))


if __name__ == "__main__":
    unittest.main()
