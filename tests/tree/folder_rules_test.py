"""Includes run one way, and only the files that may name LibTorch, CUDA or our insides do."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A folder may include those before it. The files of launcher/ and worker/ themselves come last.
LAUNCHER = [
    "output",
    "cluster",
    "supervisor",
    "process",
    "net",
    "report",
    "leader",
    "daemon",
    "cli",
]
WORKER = [
    "compat",
    "status",
    "device",
    "comm",
    "formats",
    "model",
    "capture",
    "autograd",
    "metrics",
    "tensor_parallel",
    "fsdp",
    "parallel",
    "optim",
    "data",
    "snapshot",
    "checkpoint",
    "weights",
    "compiled",
    "readers",
    "runtime",
    "check",
]
CUDA_FILES = {
    "worker/comm/nccl.cpp",
    "worker/device/cuda_facts.cpp",
    "worker/device/cuda_graph.cpp",
}
LIBTORCH = re.compile(r"(torch|ATen|c10|caffe2)/")
# LibTorch marks what is private with an underscore, with "unsafe", or with a namespace.
PRIVATE = re.compile(
    r"(at::|\.|->)_[a-z]\w*\(|unsafeGet|\b(at|c10|torch)(::\w+)*::(impl|detail)::"
    r"|<torch/csrc/(autograd|profiler)/"
)
CUDA = re.compile(r"cuda|nccl", re.IGNORECASE)


def includes(*folders: str) -> list[tuple[str, str, bool]]:
    """Each as the file, what it includes, and whether that is in quotes."""
    found = [
        (str(file.relative_to(ROOT)), name, mark == '"')
        for folder in folders
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".h", ".cpp")
        for mark, name in re.findall(r'^#include ([<"])(.*)[>"]', file.read_text(), re.MULTILINE)
    ]
    assert found, f"{folders} have no sources"
    return found


def allowed_for(file: str) -> tuple[str, ...]:
    top, folder = file.split("/")[:2]
    if top in ("common", "proto"):
        return ("common/", f"{top}/")
    order = LAUNCHER if top == "launcher" else WORKER
    if "." in folder:
        return ("common/", "proto/", f"{top}/")
    below = order[: order.index(folder) + 1]
    return ("common/", "proto/", *(f"{top}/{name}/" for name in below))


class FolderRules(unittest.TestCase):
    def test_includes_run_one_way(self) -> None:
        for file, name, is_ours in includes("common", "proto", "launcher", "worker"):
            if is_ours and "gloo_headers" not in file:
                self.assertTrue(name.startswith(allowed_for(file)), f"{file} includes {name}")

    def test_the_launcher_never_sees_libtorch(self) -> None:
        for file, name, _ in includes("common", "proto", "launcher"):
            self.assertFalse(LIBTORCH.match(name) or name.startswith("ddplaunch/"), file)

    def test_few_files_name_cuda(self) -> None:
        found = includes("common", "proto", "launcher", "worker")
        naming = {file for file, name, is_ours in found if not is_ours and CUDA.search(name)}
        self.assertEqual(naming, CUDA_FILES)

    def test_private_calls_are_in_compat(self) -> None:
        files = [file for file in (ROOT / "worker").rglob("*") if file.suffix in (".h", ".cpp")]
        folders = {file.parent.name for file in files if PRIVATE.search(file.read_text())}
        self.assertEqual(folders, {"compat"})

    def test_only_the_context_and_the_worker_see_the_whole_runtime(self) -> None:
        users = {file for file, name, _ in includes("worker") if name.endswith("/runtime.h")}
        made_from_a_context = {
            "compiled_module",
            "group",
            "parallel_layers",
            "sharded_module",
            "sync_batch_norm",
        }
        self.assertEqual(
            {Path(file).stem for file in users}, {"context", "worker", *made_from_a_context}
        )

    def test_public_headers_need_only_libtorch_and_show_no_c10d(self) -> None:
        for file, name, _ in includes("worker/include"):
            is_standard = name.isidentifier()
            self.assertTrue(is_standard or name.startswith("ddplaunch/") or LIBTORCH.match(name))
            self.assertNotIn("c10d", (ROOT / file).read_text(), file)

    def test_nothing_behind_the_context_includes_it(self) -> None:
        for file, name, _ in includes(*(f"worker/{name}" for name in WORKER[:-2])):
            self.assertNotIn(name, ("ddplaunch/context.h", "ddplaunch/ddplaunch.h"), file)

    def test_examples_use_the_public_api(self) -> None:
        for file, name, is_ours in includes("examples"):
            self.assertTrue(not is_ours or (ROOT / file).parent.joinpath(name).exists(), file)
            self.assertNotIn("detail", name, file)


if __name__ == "__main__":
    unittest.main()
