"""What the machine has: its PyTorch and its GPUs. Run as a program, it prints that as JSON."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

PROBE_SECONDS = 120  # A first import reads gigabytes from a cold disk.


class CannotStartError(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    torch: str
    cuda: str
    nccl: str
    driver: str
    gpus: list[str]
    cores: int
    python: str
    glibc: str
    library_dirs: list[str]


def driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).split()[0]
    except (OSError, subprocess.SubprocessError):
        return ""


def look() -> Machine:
    import torch

    package = Path(torch.__file__).parent
    libtorch = (package / "lib/libtorch_cpu.so").resolve().parent
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    nvidia = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    return Machine(
        torch=str(torch.__version__),
        cuda=torch.version.cuda or "",
        nccl=".".join(map(str, torch.cuda.nccl.version())) if torch.version.cuda else "",
        driver=driver_version(),
        gpus=gpus,
        cores=len(os.sched_getaffinity(0)),
        python=platform.python_version(),
        glibc=platform.libc_ver()[1],
        library_dirs=[str(folder) for folder in (libtorch, *nvidia)],
    )


def probe() -> Machine:
    """Looks from another process, so that the kit itself holds nothing on a GPU."""
    try:
        done = subprocess.run(
            [sys.executable, __file__],
            capture_output=True,
            text=True,
            timeout=PROBE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise CannotStartError(
            f"torch has not listed the GPUs within {PROBE_SECONDS} s. Check nvidia-smi."
        ) from None
    if done.returncode != 0:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise CannotStartError(
            f"{sys.executable} cannot use torch ({cause}). Run the kit with a Python that can."
        )
    return Machine(**json.loads(done.stdout.splitlines()[-1]))


def require_fit(machine: Machine, build: dict[str, str], device: str) -> None:
    """The kit's programs load the machine's LibTorch, so it must be the one they were built for."""
    cuda = machine.cuda.split(".")[0]
    if machine.torch.split("+")[0] != build["torch"] or build["cuda"] not in ("", cuda):
        wanted = build["torch"] + (f" for CUDA {build['cuda']}" if build["cuda"] else "")
        raise CannotStartError(
            f"this kit needs torch {wanted}, but {sys.executable} has {machine.torch}. "
            f"Install that version: pip install torch=={build['torch']}"
        )
    if device == "cuda" and not (machine.gpus and build["cuda"]):
        cause = "torch finds none" if build["cuda"] else "this kit was packed with --cpu"
        raise CannotStartError(
            f"there is no GPU to test: {cause}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or "
            "rehearse with --device cpu."
        )


if __name__ == "__main__":
    print(json.dumps(asdict(look())))
