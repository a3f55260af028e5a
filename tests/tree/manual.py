"""Finds the manual's pages and their code. Run with a path, it writes their C++ there."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language: str) -> list[tuple[Path, str]]:
    pattern = re.compile(rf"^```{language}\n(.*?)^```$", re.MULTILINE | re.DOTALL)
    return [(page, code) for page in PAGES for code in pattern.findall(page.read_text())]


def cpp_of_the_manual() -> str:
    after_diffs = [
        (page, "".join(line[1:] for line in code.splitlines(True) if not line.startswith("-")))
        for page, code in blocks("diff")
    ]
    examples = {file.read_text() for file in (ROOT / "examples").rglob("*.cpp")}
    parts = ['#include "tests/tree/manual_setting.h"\n']
    for number, (page, code) in enumerate(blocks("cpp") + after_diffs):
        if code not in examples:
            parts.append(f"// {page.name}\nvoid snippet_{number}() {{\n{code}}}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    # The same text is not written again, which would have it compiled again.
    target, text = Path(sys.argv[1]), cpp_of_the_manual()
    if not target.exists() or target.read_text() != text:
        target.write_text(text)
