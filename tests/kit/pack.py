"""Writes the kit: one zip archive that python3 runs. scripts/gpu-kit calls this after a build."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MAX_BYTES = 40_000_000
# The kit keeps the build folder's layout, so that the programs find each other as they do there.
BUILT = (
    "bin/ddplaunch",
    "bin/ddplaunch-worker",
    "lib/libddplaunch.so",
    "examples/*.so",
    "tests/on_every_rank.so",
    "tests/scenarios.so",
    "tests/workloads.so",
)
SOURCES = (
    "LICENSE",
    "python/ddplaunch/*.py",
    "tests/bench/*.py",
    "tests/fixtures/*/*/*",
    "tests/integration/compiled_models.py",
    "tests/integration/share_one_gpu.sh",
    "tests/kit/*.py",
)
# The machine's own PyTorch brings these.
FROM_PYTORCH = re.compile(r"lib(torch|c10|cu|nv|nccl)")


def find_all(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    found: list[Path] = []
    for pattern in patterns:
        if not (matches := sorted(folder.glob(pattern))):
            sys.exit(f"{folder / pattern} is missing. Run scripts/gpu-kit pack, which builds it.")
        found += matches
    return found


def binutil(toolchain: Path, name: str, *arguments: str | Path) -> str:
    program = toolchain / f"bin/x86_64-conda-linux-gnu-{name}"
    return subprocess.check_output([program, *arguments], text=True)


def libraries_of(programs: list[Path], toolchain: Path) -> list[Path]:
    """All that they load from the toolchain's environment. glibc is not there."""
    found: list[Path] = []
    pending = list(programs)
    while pending:
        dynamic = binutil(toolchain, "readelf", "--dynamic", pending.pop())
        for name in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic):
            library = toolchain / "lib" / name
            if library.exists() and not FROM_PYTORCH.match(name) and library not in found:
                found.append(library)
                pending.append(library)
    return found


def describe_build(build_dir: Path) -> dict[str, str]:
    version = subprocess.check_output([build_dir / "bin/ddplaunch", "--version"], text=True)
    libtorch = re.search(r"LibTorch (\d+\.\d+\.\d+)", version)
    cuda = re.search(r"CUDA (\d+)\.", version)
    assert libtorch, version
    commit = subprocess.run(
        ["git", "-C", ROOT, "describe", "--always", "--dirty", "--exclude=*"],
        capture_output=True,
        text=True,
        check=False,
    )
    return {
        "commit": commit.stdout.strip() or "unknown",
        "version": " ".join(version.split()),
        "torch": libtorch[1],
        "cuda": cuda[1] if cuda else "",
    }


def pack(build_dir: Path, toolchain: Path, path: Path) -> None:
    ours = find_all(build_dir, BUILT)
    # Our own files keep their functions' names, for the stack of a rank that fails.
    binaries = [(file, str(file.relative_to(build_dir)), "--strip-debug") for file in ours]
    binaries += [
        (file, f"lib/{file.name}", "--strip-all") for file in libraries_of(ours, toolchain)
    ]
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        archive.write(ROOT / "tests/kit/unpack.py", "__main__.py")
        archive.writestr("build.json", json.dumps(describe_build(build_dir)))
        for file in find_all(ROOT, SOURCES):
            archive.write(file, f"source/{file.relative_to(ROOT)}")
        for file, name, how in binaries:
            stripped = Path(scratch, file.name)
            binutil(toolchain, "strip", how, "-o", stripped, file)
            archive.write(stripped, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("build_dir", "toolchain", "archive"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    args.archive.parent.mkdir(parents=True, exist_ok=True)
    unfinished = args.archive.with_name(args.archive.name + ".part")
    pack(args.build_dir, args.toolchain, unfinished)
    size = unfinished.stat().st_size
    if size >= MAX_BYTES:
        sys.exit(f"{unfinished} has {size:,} bytes, but a kit must stay under {MAX_BYTES:,}.")
    unfinished.replace(args.archive)
    print(f"Packed {args.archive}: {size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
