"""Exports timm's ResNet-18 for train.cpp, with images to fine-tune it on."""

import argparse
from pathlib import Path

import ddplaunch
import timm
import torch
from torch import Tensor, nn

NAME = "resnet18.a1_in1k"


def export(model: nn.Module, images: Tensor, labels: Tensor, folder: Path) -> None:
    # Convolutions are fastest in this layout. The trainer's inputs are converted to it.
    model.to(memory_format=torch.channels_last)
    example = images[:8].to(next(model.parameters()).device, memory_format=torch.channels_last)
    ddplaunch.export(model, example, folder / "model.ddpm", modes=["train"])
    torch.save({"images": images, "labels": labels}, folder / "data.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder with a subfolder for each class")
    parser.add_argument("folder", type=Path, help="where the model and the images' tensors go")
    args = parser.parse_args()
    dataset = timm.data.ImageDataset(str(args.images))
    classes = len(dataset.reader.class_to_idx)
    model = timm.create_model(NAME, pretrained=True, num_classes=classes)
    dataset.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images, labels = next(iter(torch.utils.data.DataLoader(dataset, len(dataset), shuffle=True)))
    export(model.to("cuda" if torch.cuda.is_available() else "cpu"), images, labels, args.folder)


if __name__ == "__main__":
    main()
