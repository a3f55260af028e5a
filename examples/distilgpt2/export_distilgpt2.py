"""Exports Hugging Face's DistilGPT-2 for train.cpp, with a text to fine-tune it on."""

import argparse
from pathlib import Path

import ddplaunch
import torch
from torch import Tensor
from transformers import AutoTokenizer, GPT2LMHeadModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

NAME = "distilbert/distilgpt2"
MAX_TOKENS = 128


def export(model: GPT2LMHeadModel, tokens: Tensor, mask: Tensor, folder: Path) -> None:
    """Each row of `tokens` is a sample, with padding on its right where `mask` is 0."""
    example = {"input_ids": tokens[:4], "attention_mask": mask[:4], "labels": tokens[:4]}
    ddplaunch.export(
        model,
        example | {"use_cache": False},
        folder / "model.ddpm",
        dynamic_dims=(0, 1),
        outputs=["loss"],
        blocks=GPT2Block,
        modes=["train"],
    )
    torch.save({"tokens": tokens.cpu(), "mask": mask.cpu()}, folder / "data.pt")
    model.config.save_pretrained(folder)  # from_pretrained needs it beside the trained weights.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file with one sample on each line")
    parser.add_argument("folder", type=Path, help="where the model and the tokens go")
    args = parser.parse_args()
    lines = args.text.read_text(encoding="utf-8-sig").splitlines()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    samples = [line.strip() + tokenizer.eos_token for line in lines if line.strip()]
    if not samples:
        parser.error(f"{args.text} has no text")
    batch = tokenizer(
        samples, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
    )
    order = torch.randperm(len(samples))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens, mask = (batch[key][order].to(device) for key in ("input_ids", "attention_mask"))
    export(GPT2LMHeadModel.from_pretrained(NAME).to(device), tokens, mask, args.folder)
    tokenizer.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
