"""Usage: exported_examples_test.py BUILD_DIR Gpt2|Resnet [--published]

Trains an example for 20 steps on three ranks, beside one eager process. The model is a tiny one of
the example's class, or with --published the example's own, which is then downloaded.
"""

import copy
import json
import runpy
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
import torchvision_stubs  # noqa: F401
from safetensors.torch import load_file
from torch.nn import functional as F

EXAMPLES = Path(__file__).parents[2] / "examples"
BUILD_DIR = Path(sys.argv.pop(1))
PUBLISHED = "--published" in sys.argv and not sys.argv.remove("--published")
RANKS = 3


class ExampleTest(unittest.TestCase):
    def start(self, name):
        torch.manual_seed(0)
        self.name = name
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        return runpy.run_path(EXAMPLES / name / f"export_{name}.py")

    def train_on_ranks(self):
        flags = f"--nproc {RANKS} --device cpu --log-every 1 --log-dir".split()
        trainer = BUILD_DIR / f"examples/{self.name}.so"
        command = [BUILD_DIR / "bin/ddplaunch", *flags, self.folder, trainer, self.folder]
        subprocess.run(command, check=True, timeout=500)
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["metrics"]["loss"] for line in lines]

    def assert_same_run(self, losses, expected_losses, states, tolerance):
        """`states` are those at the start, of the ranks and of the eager process."""
        self.assertEqual(len(losses), 20)
        self.assertGreater(expected_losses[0] - min(expected_losses[10:]), 0.02)
        loss_gap = max(abs(a - b) for a, b in zip(losses, expected_losses, strict=True))
        self.assertEqual(states[1].keys(), states[2].keys())
        start, ours, eager = (torch.cat([s[key].flatten() for key in states[0]]) for s in states)
        share = float((ours - eager).norm() / (eager - start).norm())
        print(f"losses differ by {loss_gap:.1e}, and the state by {share:.1e} of its change")
        self.assertLess(loss_gap, 1e-5)  # The metrics are floats.
        self.assertLess(share, tolerance)


class Gpt2(ExampleTest):
    def test_follows_eager_and_loads_with_from_pretrained(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        example = self.start("distilgpt2")
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        if PUBLISHED:
            model = GPT2LMHeadModel.from_pretrained(example["NAME"], **no_dropout)
        else:
            sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 99, "n_positions": 32}
            model = GPT2LMHeadModel(
                GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
            )
        count = 19 * 8 + 2  # In the last step, a rank has a dummy batch.
        tokens = torch.randint(1, 9, (count, 24))
        mask = (torch.arange(24) < torch.randint(2, 25, (count, 1))).long()
        start = copy.deepcopy(model.state_dict())
        example["export"](model, tokens, mask, self.folder)
        losses = self.train_on_ranks()

        expected = []
        optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5)
        for ids, keep in zip(tokens.split(8), mask.split(8), strict=True):
            loss = model(ids, attention_mask=keep, labels=ids.masked_fill(keep == 0, -100)).loss
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            expected.append(loss.item())
        trained, report = GPT2LMHeadModel.from_pretrained(self.folder, output_loading_info=True)
        self.assertFalse(any(report.values()), report)
        self.assertIs(trained.lm_head.weight, trained.transformer.wte.weight)
        self.assert_same_run(
            losses, expected, (start, trained.state_dict(), model.state_dict()), 1e-3
        )


class Resnet(ExampleTest):
    def test_follows_eager_with_batch_norm(self):
        import timm

        example = self.start("resnet18")
        tiny = {} if PUBLISHED else {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)}
        # In float32, even eager's gradients of this model change by a hundredth with rounding.
        model = timm.create_model(example["NAME"], PUBLISHED, num_classes=4, **tiny).double()
        labels = torch.randint(4, (19 * 16 + 9,))
        images = torch.randn(len(labels), 3, 64, 64).double() + labels.view(-1, 1, 1, 1)
        start = copy.deepcopy(model.state_dict())
        example["export"](model, images, labels, self.folder)
        losses = self.train_on_ranks()

        # BatchNorm sees one rank's slice, and the job keeps rank 0's statistics.
        expected = []
        optimizer = torch.optim.SGD(model.train().parameters(), 0.01, 0.9)
        for batch, targets in zip(images.split(16), labels.split(16), strict=True):
            first, *others = batch.tensor_split(RANKS)
            logits = [model(first)]
            for part in others:
                buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
                logits.append(torch.func.functional_call(model, buffers, part))
            loss = F.cross_entropy(torch.cat(logits), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            expected.append(loss.item())
        trained = load_file(self.folder / "model.safetensors")
        self.assert_same_run(losses, expected, (start, trained, model.state_dict()), 1e-8)


if __name__ == "__main__":
    unittest.main()
