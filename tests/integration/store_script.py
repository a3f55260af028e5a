"""Uses the store at MASTER_PORT in the way that its argument names."""

import os
import socket
import sys

RANK = int(os.environ["RANK"])
ADDRESS, PORT = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def only_connects() -> None:
    from torch.distributed import TCPStore

    store = TCPStore(ADDRESS, PORT, is_master=False)
    store.set(str(RANK), "here")
    store.wait(["0", "1"])


def rank_0_ends_first() -> None:
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://"))
    if RANK == 0:
        store.set("pipe", f"/proc/{os.getpid()}/fd/{os.pipe()[0]}")  # It closes when we exit.
        store.wait(["watched"])
        return
    with open(store.get("pipe"), "rb") as pipe:
        store.set("watched", "")
        pipe.read()
    assert store.get("pipe")


def takes_another_port() -> None:
    import torch.distributed as dist

    os.environ["MASTER_PORT"] = sys.argv[2]
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()


def listens_itself() -> None:
    if RANK == 0:
        socket.create_server((ADDRESS, PORT)).close()


globals()[sys.argv[1]]()
print(f"rank {RANK} is done")
