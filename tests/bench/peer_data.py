"""Reads the files of loaders.py with Python's libraries, and prints what data_files.so prints."""

import argparse
import json
import time
from collections.abc import Iterable
from typing import Any

import datasets
import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader, Dataset

BATCH = 64
SHUFFLE_BUFFER = 4096
SEQUENCE = 1024


class Tokens(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, path: str) -> None:
        self.tokens = np.asarray(np.load(path, mmap_mode="r"))  # A memmap's slices are slower.

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // SEQUENCE

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        row = self.tokens[index * SEQUENCE : (index + 1) * SEQUENCE + 1]
        tokens = torch.from_numpy(row.astype(np.int64))
        return tokens[:-1], tokens[1:]


def batches_of(kind: str, files: list[str], workers: int) -> Iterable[Any]:
    """Each library batches by itself where it can, which is its fastest way."""
    if kind == "tokens":
        return DataLoader(Tokens(files[0]), BATCH, shuffle=True, num_workers=workers)
    if kind == "tar":
        samples = webdataset.WebDataset(files, shardshuffle=len(files)).shuffle(SHUFFLE_BUFFER)
        batches = samples.decode().to_tuple("npy", "cls").batched(BATCH)
        return DataLoader(batches, None, num_workers=workers)
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    batches = rows.shuffle(0, buffer_size=SHUFFLE_BUFFER).with_format("numpy").batch(BATCH)
    return (list(batch.values()) for batch in DataLoader(batches, None, num_workers=workers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=["tokens", "tar", "arrow"])
    parser.add_argument("files", nargs="+")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    start = time.perf_counter()
    samples = sum(len(batch[0]) for batch in batches_of(args.format, args.files, args.workers))
    print(json.dumps({"samples": samples, "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
