"""What it costs a small step to be watched: a live line, metrics and their files."""

import json
import os
import pty
import statistics
import subprocess
import tempfile
from contextlib import suppress
from functools import partial

from contenders import Contenders, alternate

MOST_SLOWDOWN = 1.03
# Many short runs, as the machine's speed drifts by far more than that.
ROUNDS_FOR_EACH = 8


def step_ms(contenders: Contenders, watched: bool) -> float:
    with tempfile.TemporaryDirectory() as logs:
        command = contenders.workload("mlp", "--steps", "1000", *(["--log"] if watched else []))
        command[1:1] = ["--log-dir", logs] if watched else ["--progress", "off"]
        variables = {name: value for name, value in os.environ.items() if name != "CI"}
        ours, theirs = pty.openpty()
        with subprocess.Popen(
            command, stdout=theirs, stderr=theirs, env=variables | {"TERM": "xterm"}
        ):
            os.close(theirs)
            output = b""
            with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
                while chunk := terminal.read(65536):
                    output += chunk
    if watched != (b"steps/s" in output):
        raise SystemExit(f"the live line is not as it should be:\n{output!r}")
    result = json.JSONDecoder().raw_decode(output[output.index(b'{"step_ms') :].decode())[0]
    return float(result["step_ms"])


def measure_watching(contenders: Contenders, rounds: int) -> None:
    runs = {name: partial(step_ms, contenders, name == "watched") for name in ("plain", "watched")}
    results = alternate(dict(runs), ROUNDS_FOR_EACH * rounds)
    pairs = zip(results["watched"], results["plain"], strict=True)
    low, middle, high = statistics.quantiles(watched / plain for watched, plain in pairs)
    print(
        f"\nWatched, mlp's step takes {middle:.3f} times as long (quartiles {low:.3f} and "
        f"{high:.3f}). Goal: {MOST_SLOWDOWN} {'met' if middle <= MOST_SLOWDOWN else 'MISSED'}."
    )
