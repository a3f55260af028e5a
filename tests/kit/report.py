"""The kit's JSON report and its log. Both are written as results come."""

import json
from pathlib import Path

from jobs import Figures

VERSION = 1


class Report:
    def __init__(self, folder: Path, name: str, facts: Figures) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder.resolve() / f"{name}.log"
        self.path = self.log.with_suffix(".json")
        self.facts = dict(facts)
        self.suites: dict[str, Figures] = {}
        self.log.write_text("")

    def say(self, text: str) -> None:
        print(text, flush=True)
        with self.log.open("a") as log:
            print(text, file=log)

    def expect(self, names: list[str]) -> None:
        """Until a suite has a result it counts as not run, also if the kit is killed."""
        self.suites |= {name: {"status": "not run"} for name in names}
        self.write()

    def record(
        self,
        name: str,
        status: str,
        seconds: float,
        reason: str = "",
        figures: Figures | None = None,
    ) -> None:
        details = {"reason": reason} if reason else {"figures": figures or {}}
        self.suites[name] = {"status": status, "seconds": round(seconds, 1), **details}
        self.say(f"{status:<9} {seconds:5.1f} s  {name}{': ' if reason else ''}{reason}")
        self.write()

    def failures(self) -> list[str]:
        return [name for name, suite in self.suites.items() if suite["status"] != "passed"]

    def write(self) -> None:
        failures = self.failures()
        verdict = {"passed": not failures, "failures": failures}
        content = {"version": VERSION, **verdict, **self.facts, "suites": self.suites}
        unfinished = self.path.with_suffix(".part")
        unfinished.write_text(json.dumps(content, indent=1) + "\n")
        unfinished.replace(self.path)
