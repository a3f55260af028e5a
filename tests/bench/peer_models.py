"""The benchmark's workloads in Python. models.cpp has the same layers in the same order."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    input_shape: tuple[int, ...]  # One rank's micro-batch.
    steps: int
    classes: int = 10
    micro_batches: int = 1
    reads_tokens: bool = False
    # bfloat16 autocast, gradient clipping and channels-last images, as in a real training run.
    mixed_precision: bool = False

    def draw_batch(self) -> tuple[Tensor, Tensor]:
        shape = self.input_shape
        if self.reads_tokens:
            return torch.randint(self.classes, shape), torch.randint(self.classes, shape).flatten()
        return torch.randn(shape), torch.randint(self.classes, shape[:1])


class Block(nn.Module):
    """A pre-norm causal transformer block."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(F.gelu(self.up(self.norm2(x))))
        return x


class Gpt(nn.Module):
    """The output layer shares the token embedding's weights."""

    def __init__(self, vocabulary: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        blocks = [Block(width, width // 64) for _ in range(layers)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.body(F.embedding(x, self.tokens) + self.positions)
        return F.linear(hidden.flatten(0, 1), self.tokens)


def conv_and_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    """ResNet's block, with the stride in its 3x3 convolution."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = conv_and_norm(inputs, width, 1)
        self.middle = conv_and_norm(width, width, 3, stride)
        self.widen = conv_and_norm(width, 4 * width, 1)
        self.shortcut = None if inputs == 4 * width else conv_and_norm(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.widen(self.middle(self.narrow(x).relu_()).relu_())
        return y.add_(x if self.shortcut is None else self.shortcut(x)).relu_()


def mlp(_full_size: bool) -> Workload:
    """Bound by per-step overhead and latency."""
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    return Workload(nn.Sequential(*layers), (64, 784), 500)


def conv(_full_size: bool) -> Workload:
    """Bound by compute."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)]
    return Workload(nn.Sequential(*layers), (64, 1, 28, 28), 40)


def wide(_full_size: bool) -> Workload:
    """Bound by gradient exchange and the optimizer: 25 million parameters."""
    layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return Workload(nn.Sequential(*layers, nn.Linear(2048, 10)), (32, 2048), 15)


def transformer(_full_size: bool) -> Workload:
    """Many small parameter tensors."""
    blocks = [Block(256, 4) for _ in range(6)]
    return Workload(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 256, 10)), (4, 32, 256), 30)


def gpt2(full_size: bool) -> Workload:
    """GPT-2 small. Its 50,257 tokens are padded to a multiple of 64, as fast kernels need."""
    vocabulary, length, width, layers = (50304, 1024, 768, 12) if full_size else (4096, 128, 256, 4)
    return Workload(
        Gpt(vocabulary, length, width, layers),
        (8 if full_size else 2, length),
        steps=30 if full_size else 10,
        classes=vocabulary,
        micro_batches=4 if full_size else 2,
        reads_tokens=True,
        mixed_precision=True,
    )


def resnet50(full_size: bool) -> Workload:
    width, depths = (64, (3, 4, 6, 3)) if full_size else (32, (1, 1, 1, 1))
    model = nn.Sequential(*conv_and_norm(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    inputs = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            model.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)])
    return Workload(
        model,
        (128, 3, 224, 224) if full_size else (8, 3, 96, 96),
        steps=30 if full_size else 10,
        classes=1000,
        micro_batches=2,
        mixed_precision=True,
    )


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    make.__name__: make for make in (mlp, conv, wide, transformer, gpt2, resnet50)
}


def flops_per_item(name: str, full_size: bool) -> float:
    """What forward and backward compute for one token or sample, in products and convolutions."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        workload = WORKLOADS[name](full_size)
        x, y = workload.draw_batch()
        workload.model(x).sum().backward()
    return float(counter.get_total_flops()) / y.numel()
