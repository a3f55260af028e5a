"""Usage: gpt2_lora_test.py BUILD_DIR

Runs examples/gpt2_lora on a tiny GPT-2 with random weights, beside one process that uses peft.
"""

import runpy
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
import torchvision_stubs  # noqa: F401
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup

EXAMPLE = Path(__file__).parents[2] / "examples/gpt2_lora"
BUILD_DIR = Path(sys.argv.pop(1))
STEPS, SEQUENCES, LENGTH, RATE = 20, 7, 12, 0.01


def publish_tiny_gpt2(folder):
    """As the published file, it has attention masks, and its keys have no prefix."""
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 16}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
    for parameter in model.parameters():
        parameter.detach().add_(0.3 * torch.randn_like(parameter))
    model.config.save_pretrained(folder)
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 16, 16).tril() for layer in range(2)}
    save_file(model.transformer.state_dict() | masks, folder / "model.safetensors")
    return model


def train_with_peft(base, adapter, tokens):
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(base, config)
    set_peft_model_state_dict(model, adapter)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    scheduler = get_cosine_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        logits = model(tokens[:-1].view(SEQUENCES, LENGTH)).logits
        F.cross_entropy(logits.flatten(0, 1), tokens[1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return get_peft_model_state_dict(model)


class Gpt2Lora(unittest.TestCase):
    def test_resumes_follows_peft_and_loads_there(self):
        torch.manual_seed(0)
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        out = folder / "out"
        base = publish_tiny_gpt2(folder)
        tokens = torch.randint(50, (SEQUENCES * LENGTH + 1,))
        np.save(folder / "tokens.npy", tokens.numpy().astype(np.uint16))

        def launch(launcher_flags, trainer_flags):
            # Each batch is the whole dataset, so the shuffle does not matter.
            flags = f"--epochs {STEPS} --batch {SEQUENCES} --length {LENGTH} --lr {RATE}".split()
            launcher = [BUILD_DIR / "bin/ddplaunch", "--device", "cpu", *launcher_flags]
            trainer = [BUILD_DIR / "examples/gpt2_lora.so", folder, folder / "tokens.npy"]
            command = [*launcher, *trainer, "--out", out, *flags, *trainer_flags]
            subprocess.run(command, check=True, timeout=250)

        # The first step has a rate of 0, so this checkpoint has the adapter's initial values.
        launch(["--nproc", "2", "--max-steps", "1"], [])
        initial = {
            "base_model.model.transformer." + key.removeprefix("model/"): values
            for file in out.glob("step-00000001/shared-*")
            for key, values in load_file(file).items()
            if key.startswith("model/")
        }
        launch(["--nproc", "3"], ["--shard"])

        trained = load_file(out / "adapter_model.safetensors")
        self.assertEqual(trained.keys(), initial.keys())
        expected = train_with_peft(base, initial, tokens)
        torch.testing.assert_close(trained, expected, rtol=0, atol=1e-4)
        with_adapter, without = runpy.run_path(EXAMPLE / "compare_with_peft.py")["differences"](out)
        self.assertLess(with_adapter, 1e-4)
        self.assertGreater(without, 0.1)


if __name__ == "__main__":
    unittest.main()
