"""What the tests of loaders share: a dataset of files, and a way to ask the mount what it has worked out."""

import json
import os
import subprocess
import time
from pathlib import Path

ROOT = Path("my data").absolute()


class Files:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        for path in self.samples[index]:
            with open(path, "rb") as file:
                file.read()
                # As in a dataset that is larger than RAM. One that the kernel holds has no need of an order.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        # Decoding, which also leaves a busy machine time to follow.
        time.sleep(0.002)
        return index


def status():
    return json.loads(subprocess.check_output([os.environ["FEEDFS"], "status", ROOT, "--json"]))


def prefetch():
    return status()["prefetch"]


def known_share(folder):
    """Reads in name order fit any folder above the dataset as well, so the nearest counts."""
    while status()["is_fetching"]:
        time.sleep(0.05)
    around = [dataset for dataset in prefetch()["datasets"] if f"{folder}/".startswith(dataset["path"])]
    return max(around, key=lambda dataset: len(dataset["path"]))["known_share"] if around else None
