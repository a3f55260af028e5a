"""How a suite runs its commands: into the log, and within its time limit."""

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

GRACE_SECONDS = 5
# How the line that explains a failure starts, from GoogleTest, from ddplaunch and from Python.
CAUSE = re.compile(r"\[  FAILED  \]|root cause:|(\[rank\d+\]: )?[\w.]+Error: ")
Figures = Mapping[str, object]


class SuiteError(Exception):
    pass


class TimeLimitError(SuiteError):
    pass


@dataclass(frozen=True)
class Jobs:
    """One suite's means to run commands. They run in `folder`, which is new and the suite's own."""

    log: Path
    folder: Path
    deadline: float  # By time.monotonic().
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(
        self,
        command: Sequence[str | Path],
        variables: Mapping[str, str] | None = None,
        code: int = 0,
    ) -> str:
        """Returns the output. Raises SuiteError unless the command ends in time, with `code`."""
        words = [str(word) for word in command]
        with self.log.open("ab", buffering=0) as log:
            log.write(f"$ {shlex.join(words)}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={**self.variables, **(variables or {})},
                start_new_session=True,
            )
        try:
            process.wait(max(0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise TimeLimitError("it reached its time limit") from None
        finally:
            stop(process)
        output = self.log.read_bytes()[start:].decode(errors="replace")
        if process.returncode != code:
            lines = output.strip().splitlines() or ["no output"]
            cause = next((line for line in lines if CAUSE.match(line)), lines[-1])
            raise SuiteError(f"exit code {process.returncode}, not {code}: {cause}")
        return output


def stop(process: subprocess.Popen[bytes]) -> None:
    """The group's id is ours for as long as its leader has not been reaped."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise SuiteError(otherwise)


def require_replays(output: str) -> None:
    """A captured step that falls back to eager steps is right, but it proves nothing of graphs."""
    warnings = [line for line in output.splitlines() if "captured step" in line]
    require(not warnings, " ".join(warnings))


@dataclass(frozen=True)
class Suite:
    name: str
    seconds: int
    run: Callable[[Jobs], Figures | None]
    # A suite that needs more GPUs than there are is listed in the report, but is not due.
    min_gpus: int = 0
    by_default: bool = True  # Otherwise only --only runs it, as the stage has no time for it.
