"""The manual's links lead somewhere, its code holds up, and its references are complete."""

import ast
import re
import subprocess
import sys
import unittest

from manual import PAGES, ROOT, blocks

LAUNCHER = sys.argv.pop(1)

# What an engineer who knows PyTorch will search for.
PYTORCH_TERMS = (
    "torchrun",
    "init_process_group",
    "DistributedDataParallel",
    "find_unused_parameters",
    "no_sync",
    "DistributedSampler",
    "clip_grad_norm_",
    "ZeroRedundancyOptimizer",
    "ZeRO-2",
    "FSDP",
    "autocast",
    "GradScaler",
    "SyncBatchNorm",
    "DeviceMesh",
    "HSDP",
    "new_group",
    "activation checkpointing",
    "state_dict",
    "Rendezvous",
)


def anchors(text: str) -> set[str]:
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def ask_launcher(*words: str) -> str:
    return subprocess.run([LAUNCHER, *words], capture_output=True, text=True, check=True).stdout


def page_text(name: str) -> str:
    return (ROOT / "docs" / name).read_text()


def prose_of(text: str) -> str:
    return re.sub(r"(?ms)^```.*?^```$", "", text)


def missing_from_code_spans(names: set[str], page: str) -> list[str]:
    """The names that the page's inline code lacks. Part of a longer name does not count."""
    code = " ".join(re.findall(r"`([^`]+)`", prose_of(page_text(page))))
    patterns = {name: re.escape(name) + ("" if name[-1] == "(" else r"(?![\w-])") for name in names}
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){patterns[name]}", code))


def public_names(header: str) -> set[str]:
    """What a header declares for trainers, as "Type", "function(" or "field_type field".

    This relies on clang-format's layout: members are indented by two spaces, and bodies by more.
    """
    macros = re.findall(r"(?m)^#define (\w+)", header)
    for hidden in (
        r"(?ms)^namespace detail \{.*?^\}  // namespace detail",
        r"//.*",
        r"(?m)^#(.*\\\n)*.*",
        r"(?ms)^ (private|protected):.*?(?=^ public:|^\};)",
        r"(?m)(^  .*\n)+\n*(?=^ public:)",  # The members of a class start as private.
        # What only ddplaunch itself constructs, or passes to a constructor.
        r"(?m)^.*\b(Runtime|BatchStream|StepController|DataParallel|ProcessGroup)\b.*",
        r"detail::(?=LossWeight)",
        r"(?ms)(?<=\) \{\n)  detail::RunAgain.*?^\}",  # The body of recompute.
        r"(?m)^.*\b(CompiledModel|CurrentSlices|RandomStreams|StepGraph)\b.*",
        r"(?m)^.*= (delete|default);",
    ):
        header = re.sub(hidden, "", header)
    types = re.findall(r"(?m)^(?:enum class|class|struct) (?:DDPLAUNCH_API )?(\w+)", header)
    aliases = re.findall(r"(?:using |TORCH_MODULE\()(\w+)(?: =|\))", header)
    enumerators = re.findall(r"\bk[A-Z]\w*", header)
    fields = re.findall(r"(?m)^  (?!using )([\w:<>]+ \w+)(?: = .*|\{\})?;", header)
    functions = re.findall(
        r"(?m)^(?:  )?(?!using |std::function)[\w\[][^(\n]*?\b([a-z]\w*\()", header
    )
    return {*macros, *types, *aliases, *enumerators, *fields, *functions}


class Manual(unittest.TestCase):
    def test_links_lead_somewhere_and_the_readme_to_every_page(self) -> None:
        for page in PAGES:
            for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose_of(page.read_text())):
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

    def test_the_api_reference_has_every_public_name(self) -> None:
        headers = (ROOT / "worker/include/ddplaunch").glob("*.h*")
        names = {name for header in headers for name in public_names(header.read_text())}
        # One of each kind, so that a pattern that stops matching is noticed.
        samples = {"DDPLAUNCH_MAIN", "Context", "Save", "kState", "bool sync", "load_weights("}
        self.assertLessEqual(samples, names)
        self.assertEqual(missing_from_code_spans(names, "api.md"), [])

    def test_the_table_of_terms_has_pytorchs_main_terms(self) -> None:
        rows = re.findall(r"(?m)^\| (.*?) \|", page_text("from-pytorch.md"))
        first_column = " ".join(rows)
        self.assertEqual([term for term in PYTORCH_TERMS if term not in first_column], [])

    def test_the_command_line_reference_has_every_flag_and_subcommand(self) -> None:
        subcommands = ask_launcher("--complete", "").split()
        self.assertIn("check", subcommands)
        names = {f"ddplaunch {name}" for name in subcommands}
        for command in ([], *([name] for name in subcommands)):
            names.update(ask_launcher("--complete", *command, "--").split())
        self.assertEqual(missing_from_code_spans(names, "command-line.md"), [])

    def test_the_conda_package_has_our_version(self) -> None:
        version = ask_launcher("--version").split()[1]
        self.assertIn(f"version: {version}\n", (ROOT / "scripts/conda/recipe.yaml").read_text())


if __name__ == "__main__":
    unittest.main()
