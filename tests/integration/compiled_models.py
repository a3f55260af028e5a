"""Usage: compiled_models.py FOLDER [DEVICE]. Exports the models of the suite Compiled.

on_every_rank/compiled_twins.h computes the same functions with LibTorch's operators.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import ddplaunch
import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    """No size divides by 2 or 3. `shift` and `offset` get one gradient, in one storage."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(7))
        self.offset = nn.Parameter(torch.randn(7))
        self.norm = nn.LayerNorm(7)
        self.up = nn.Linear(7, 11)
        self.down = nn.Linear(7, 11, bias=False)
        self.down.weight.requires_grad_(False)

    def forward(self, x, mask):
        context = (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        hidden = self.up(self.norm(x + context)).tanh()
        # Backward gets a transposed view of this weight, as in GPT-2.
        return x + hidden @ self.down.weight + (self.shift + self.offset)


@dataclass
class Prediction:
    loss: torch.Tensor
    logits: torch.Tensor
    best: torch.Tensor
    attentions: None = None


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(13, 7)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(7, 13, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.arange(64.0) / 8, persistent=False)

    def forward(self, tokens, labels, *, mask, scale):
        mask = mask.unsqueeze(-1).double()
        x = self.embedding(tokens) + self.positions[: tokens.size(1), None]
        for block in self.blocks:
            x = block(x, mask)
        x[:, 0] *= scale  # In place, through a view of what a block has returned.
        with torch.no_grad():
            size = x.abs().mean(-1, keepdim=True)
        logits = self.head(x / size)
        return Prediction(
            F.cross_entropy(logits.transpose(1, 2), labels), logits, logits.argmax(-1)
        )


class NoisyBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5, bias=False)
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        return F.dropout(self.norm(self.linear(x).float()), 0.25, self.training).tanh()


def write_variant(source, destination, change):
    records = torch.load(source)
    manifest = json.loads(bytes(records["ddplaunch/manifest"]))
    change(manifest)
    text = bytearray(json.dumps(manifest).encode())
    records["ddplaunch/manifest"] = torch.frombuffer(text, dtype=torch.uint8)
    destination.parent.mkdir(exist_ok=True)
    torch.save(records, destination)


def main(folder, device="cpu"):
    folder = Path(folder)
    torch.manual_seed(0)
    tokens = torch.randint(13, (4, 6), device=device)
    ddplaunch.export(
        Tagger().to(device, torch.float64),
        (tokens, tokens),
        folder / "tagger.ddpm",
        kwargs={"mask": torch.ones_like(tokens, dtype=torch.bool), "scale": 0.5},
        dynamic_dims=(0, 1),
        blocks=Block,
    )
    ddplaunch.export(
        nn.Sequential(*(NoisyBlock() for _ in range(3))).to(device),
        torch.randn(8, 5, device=device, requires_grad=True),
        folder / "noisy.ddpm",
        blocks=NoisyBlock,
        autocast=torch.bfloat16,
    )

    def retarget(device):
        return lambda manifest: manifest["target"].update(device=device, gpu="")

    for name in ("tagger.ddpm", "noisy.ddpm"):
        write_variant(folder / name, folder / "simulated" / name, retarget("sim"))
    variants = {
        "other_device": retarget("cuda" if device == "cpu" else "cpu"),
        "other_torch": lambda manifest: manifest.update(torch_version="1.0.0"),
        "newer_format": lambda manifest: manifest.update(format_version=2),
        "train_only": lambda manifest: manifest["modes"].pop("eval"),
    }
    for name, change in variants.items():
        write_variant(folder / "noisy.ddpm", folder / f"{name}.ddpm", change)


if __name__ == "__main__":
    main(*sys.argv[1:])
