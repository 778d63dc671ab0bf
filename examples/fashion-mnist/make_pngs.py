"""Writes Fashion-MNIST's training images as PNG files, one folder per class.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence.
"""

import gzip
import sys
from pathlib import Path

from PIL import Image

SIDE = 28


def main(source: Path, target: Path) -> None:
    pixels = gzip.decompress((source / "train-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((source / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    for index, label in enumerate(labels):
        folder = target / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.frombytes("L", (SIDE, SIDE), pixels[index * SIDE**2 : (index + 1) * SIDE**2])
        image.save(folder / f"{index:05}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
