"""Loads the adapter of train.cpp with peft, and compares its logits with those of the trainer."""

import argparse
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

TOLERANCE = 1e-3  # GPT-2's logits reach 100 and more, so rounding alone gives about 1e-4.


def differences(folder: Path) -> tuple[float, float]:
    """The largest differences from the trainer's logits, with the adapter and without it."""
    sample = load_file(folder / "logits.safetensors")
    model = AutoPeftModelForCausalLM.from_pretrained(folder).eval()

    @torch.no_grad()
    def largest() -> float:
        return float((model(sample["tokens"]).logits - sample["logits"]).abs().max())

    with_adapter = largest()
    with model.disable_adapter():
        return with_adapter, largest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the trainer's --out")
    with_adapter, without = differences(parser.parse_args().folder)
    print(f"the logits differ by {with_adapter:.1e} with the adapter, and {without:.1e} without")
    return 0 if with_adapter < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
