"""The devices under test, and the commands that start jobs on them."""

from dataclasses import dataclass
from pathlib import Path

from jobs import Jobs


@dataclass(frozen=True)
class Target:
    kit: Path
    device: str
    count: int  # Of GPUs. A rehearsal on CPUs runs the jobs that so many GPUs would get.
    library_path: str

    @property
    def most_ranks(self) -> int:
        """With one GPU, two ranks share it."""
        return max(2, self.count)

    def variables(self) -> dict[str, str]:
        return {"LD_LIBRARY_PATH": self.library_path, "GPU_KIT_SOURCE_DIR": f"{self.kit}/source"}

    def launch(self, jobs: Jobs, ranks: int, *arguments: str | Path, code: int = 0) -> str:
        launcher: list[str | Path] = [self.kit / "bin/ddplaunch"]
        flags = ["--device", self.device, "--strict-placement", "--progress", "off"]
        if ranks > self.count:
            script = self.kit / "source/tests/integration/share_one_gpu.sh"
            launcher = ["bash", script, str(ranks), *launcher]
        else:
            flags += ["--nproc", str(ranks)]
        # These models are tiny. On a busy machine, more threads only wait for each other.
        variables = {**self.variables(), "OMP_NUM_THREADS": "1"}
        return jobs.run([*launcher, *flags, *arguments], variables, code)
