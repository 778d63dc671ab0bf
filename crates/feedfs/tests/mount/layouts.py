"""`CASE make` writes files with a real library, in the folder `made`. `CASE STEP` reads them through the mount."""

import ctypes
import mmap
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np

MADE = Path("made")
MOUNT = Path("my data")


def columns(table):
    generator = np.random.default_rng(table)
    return {f"c{column}": generator.random(160_000) for column in range(10)}


def tables(step):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for table in range(6 if step == "make" else 2):
        name = f"{table}.parquet"
        if step == "make":
            pq.write_table(pa.table(columns(table)), MADE / name, row_group_size=20_000, compression="none")
        elif step == f"read{table}":
            assert np.array_equal(pq.read_table(MOUNT / name, columns=["c4"])["c4"], columns(table)["c4"])


def arrays(step):
    if step == "make":
        np.savez(MADE / "all.npz", **{name: np.tile(array, 3) for name, array in columns(0).items()})
    else:
        assert np.array_equal(np.load(MOUNT / "all.npz")["c4"], np.tile(columns(0)["c4"], 3))


def model(step):
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    weights = {f"w{at}": torch.arange(1_000_000) + at for at in range(5)}
    first = "m-00001-of-00002.safetensors"
    if step == "make":
        for name in (first, "m-00002-of-00002.safetensors", "other.safetensors"):
            save_file(weights, MADE / name)
        torch.save(weights, MADE / "m.pt")
    elif step == "headers":
        for path in MOUNT.glob("*.safetensors"):
            assert len(safe_open(path, "pt").keys()) == 5
    elif step == "tensor":
        with safe_open(MOUNT / first, "pt") as shard:
            assert torch.equal(shard.get_tensor("w2"), weights["w2"])
            wait_until_resident(MOUNT / first)
    else:
        assert torch.equal(torch.load(MOUNT / "m.pt")["w4"], weights["w4"])


def missing_pages(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(mapped)), pages) == 0
        return pages.raw.count(0)


def wait_until_resident(path):
    deadline = time.monotonic() + 60
    while missing_pages(path):
        assert time.monotonic() < deadline, "the pages that nobody has touched never came"
        time.sleep(0.1)


def sparse(step):
    tokens = np.memmap(MOUNT / "tokens.bin", np.uint8, "r")
    for place in range(1, 21):
        tokens[place * 40_000_000]
    pages = len(tokens) // mmap.PAGESIZE
    # This opens and maps it a second time, which must drop no page.
    assert 20 <= pages - missing_pages(MOUNT / "tokens.bin") <= pages // 100


def windows(step):
    import feedfs

    starts = random.Random(0).sample(range(0, 900_000_000, 1_000_000), k=100)
    path = MOUNT / "tokens.bin"
    if step == "announce":
        list(feedfs.Sampler(range(100), [(path, np.int64(start + 5000), 2050) for start in starts]))
    else:
        tokens = np.memmap(path, np.uint8, "r")
        for start in starts:
            tokens[start + 5000 : start + 7050].copy()


case, step = sys.argv[1:]
if step == "make":
    shutil.rmtree(MADE, ignore_errors=True)
    MADE.mkdir()
globals()[case](step)
