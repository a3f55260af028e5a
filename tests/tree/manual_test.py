"""The manual's links lead somewhere, its code holds up, and it knows every flag."""

import ast
import re
import subprocess
import sys
import unittest

from manual import PAGES, ROOT, blocks

LAUNCHER = sys.argv.pop(1)


def anchors(text: str) -> set[str]:
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def ask_launcher(*words: str) -> str:
    return subprocess.run([LAUNCHER, *words], capture_output=True, text=True, check=True).stdout


class Manual(unittest.TestCase):
    def test_links_lead_somewhere_and_the_readme_to_every_page(self) -> None:
        for page in PAGES:
            for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), f"{page.name}: {path}")
                if anchor:
                    self.assertIn(anchor, anchors(target.read_text()), page.name)
        for page in PAGES[1:]:
            self.assertIn(f"(docs/{page.name})", PAGES[0].read_text())

    def test_cmake_is_taken_from_projects_that_are_built(self) -> None:
        files = [*ROOT.glob("examples/*/CMakeLists.txt"), *ROOT.glob("tests/packaging/*/CMake*")]
        built = {line for file in files for line in file.read_text().splitlines()}
        for page, code in blocks("cmake"):
            self.assertLessEqual(set(code.splitlines()), built, page.name)

    def test_python_and_shell_parse(self) -> None:
        for page, code in blocks("python"):
            self.assertTrue(ast.parse(code, page.name).body)
        for page, code in blocks("sh"):
            parsed = subprocess.run(["bash", "-n"], input=code, text=True)
            self.assertEqual(parsed.returncode, 0, page.name)

    def test_every_flag_and_subcommand_is_there(self) -> None:
        text = "".join(page.read_text() for page in PAGES)
        subcommands = ask_launcher("--complete", "").split()
        self.assertIn("check", subcommands)
        for command in ([], *([name] for name in subcommands)):
            self.assertIn(" ".join(["ddplaunch", *command]), text)
            for flag in ask_launcher("--complete", *command, "--").split():
                self.assertTrue(flag in text, flag)

    def test_the_conda_package_has_our_version(self) -> None:
        version = ask_launcher("--version").split()[1]
        self.assertIn(f"version: {version}\n", (ROOT / "scripts/conda/recipe.yaml").read_text())


if __name__ == "__main__":
    unittest.main()
