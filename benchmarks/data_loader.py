"""One shuffled epoch in a PyTorch `DataLoader`, from a folder or through LitData. It prints the files a second."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import torch


class Folder(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, root: str) -> None:
        self.paths = sorted(f"{parent}/{name}" for parent, _, names in os.walk(root) for name in names)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> bytes:
        return Path(self.paths[index]).read_bytes()


def streamed(url: str, endpoint: str, cache: str) -> Any:
    from litdata import StreamingRawDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    return StreamingRawDataset(url, cache_dir=cache, storage_options={"endpoint_url": endpoint})


def size_of(batch: list[bytes]) -> int:
    return sum(map(len, batch))


def main() -> None:
    order, source, *rest = sys.argv[1:]
    dataset = streamed(source, *rest) if source.startswith("s3://") else Folder(source)
    # Without a seed, the order cannot be worked out.
    generator = torch.Generator().manual_seed(0) if order == "seeded" else None
    began = time.monotonic()
    loader = torch.utils.data.DataLoader(dataset, 64, True, num_workers=8, collate_fn=size_of, generator=generator)
    size = sum(loader)
    print(len(dataset) / (time.monotonic() - began), size)


if __name__ == "__main__":
    main()
