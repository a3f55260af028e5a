"""Checks that a workload's losses under ddplaunch are Python DDP's: BUILD_DIR WORKLOAD RANKS."""

import itertools
import sys
from pathlib import Path

from contenders import Contenders, loss_tolerance, require_same_losses


def main() -> None:
    build_dir, workload, ranks = sys.argv[1:]
    contenders = Contenders(Path(build_dir), int(ranks), "cpu")
    arguments = (workload, "--steps", "8", "--lr", "1e-4")
    tolerance = loss_tolerance(workload, "cpu")
    peer = contenders.peer(*arguments)
    if peer.losses[0] - peer.losses[-1] < 0.02:
        sys.exit(f"the peer's loss hardly moves, so agreement would prove nothing: {peer.losses}")
    for backend, mode in itertools.product(("shm", "gloo"), ("default", "split", "sharded")):
        ours = contenders.ours(*arguments, "--mode", mode, backend=backend)
        gap = require_same_losses(ours, peer, f"{mode} over {backend}", tolerance)
        print(f"{mode} over {backend}: the losses differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()
