"""Writes a sound input for each reader of weights and of tokens, for the fuzzer to start from."""

import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file


def main() -> None:
    folder = Path(sys.argv[1])
    net = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.BatchNorm1d(1))
    save_file(net.state_dict(), folder / "safetensors")
    (folder / "index").write_text(json.dumps({"weight_map": {"a": "b/c.d", "e": "./f"}}))
    for name, array in [("u2", np.arange(5, dtype="<u2")), ("i4", np.ones((1, 3), ">i4"))]:
        np.save(folder / name, array)
    np.array([20240801, 7, 2, *[0] * 255], np.int32).tofile(folder / "llm.c")
    newer = {"a": {1: torch.ones(2, 0, 3), "b": torch.ones(2, 3).to(torch.float8_e5m2).t()}}
    for number, (saved, protocol) in enumerate([(net.state_dict(), 2), (net, 2), ([newer], 5)]):
        archive = io.BytesIO()
        torch.save(saved, archive, pickle_protocol=protocol)
        (folder / f"zip{number}").write_bytes(archive.getvalue())
        (folder / f"pickle{number}").write_bytes(zipfile.ZipFile(archive).read("archive/data.pkl"))


if __name__ == "__main__":
    main()
