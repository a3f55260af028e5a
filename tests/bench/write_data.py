"""Writes the files that loaders.py reads, as each library does by default."""

import sys
from pathlib import Path

import datasets
import numpy as np
import webdataset

SHARDS = 16


def main() -> None:
    folder = Path(sys.argv[1])
    random = np.random.default_rng(0)
    datasets.disable_progress_bars()
    np.save(folder / "tokens.npy", random.integers(50257, size=200_000_000, dtype=np.uint16))
    for shard in range(SHARDS):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as tar:
            for number in range(2500):
                image = random.integers(256, size=(3, 32, 32), dtype=np.uint8)
                tar.write({"__key__": f"{shard}-{number}", "npy": image, "cls": number % 10})
        tokens = random.integers(50257, size=(10_000, 256), dtype=np.int32)
        rows = datasets.Dataset.from_dict({"input_ids": tokens, "label": tokens[:, 0] % 10})
        rows.to_parquet(folder / f"{shard}.parquet")


if __name__ == "__main__":
    main()
