"""Fetches the published GPT-2 for train.cpp, and turns a text into its tokens."""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

NAME = "openai-community/gpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("folder", type=Path, help="where the model and tokens.npy go")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig")
    snapshot_download(NAME, allow_patterns=FILES, local_dir=args.folder)
    tokens = AutoTokenizer.from_pretrained(args.folder)(text, verbose=False)["input_ids"]
    np.save(args.folder / "tokens.npy", np.array(tokens, dtype=np.uint16))
    print(f"{args.folder / 'tokens.npy'} has {len(tokens)} tokens")


if __name__ == "__main__":
    main()
