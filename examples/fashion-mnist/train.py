"""A seeded training run over a folder of images. It knows nothing of feedfs."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def main(folder: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images = datasets.ImageFolder(folder, transforms.Compose([transforms.Grayscale(), transforms.ToTensor()]))
    loader = DataLoader(images, batch_size=128, shuffle=True, num_workers=4)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in (1, 2):
        began, total = time.monotonic(), 0.0
        for batch, labels in loader:
            loss = nn.functional.cross_entropy(model(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader)!r}")
        print(f"epoch {epoch}: {len(images)} images in {time.monotonic() - began:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1])
