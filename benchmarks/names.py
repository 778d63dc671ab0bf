"""Listing, the memory that names take, and renewing them."""

import os
import subprocess
import time

import tools
from bucket import BIN, serve
from readers import epoch, keys_below, paced, shuffled, walk
from results import Run

LIMIT = 15.0


def listing(run: Run) -> None:
    shapes = {"flat": "data/img_{200000}.jpg", "hashed": "data/{#200000}.jpg", "nested": "data/{20}/{#50}/{200}.jpg"}
    for shape, pattern in shapes.items():
        with serve([f"{pattern}=110KB"]) as bucket:
            # s3fs sends a request per file before it returns the first name, so it cannot be stopped early.
            for tool in (tool for tool in run.mounts if tool != "s3fs" or shape == "nested"):
                with run.mount(tool, bucket, []) as root, bucket.counting() as counted:
                    done = walk(root, LIMIT)
                run.record(f"Cold walk of 200,000 files, {shape} (files/s)", tool, done.files_per_second)
                if tool == "feedfs":
                    assert done.files == 200_000
                    run.record(f"Cold walk, {shape}, list requests ÷ a serial listing's", tool, counted["lists"] / 200)


def per_file(run: Run, millions: int) -> None:
    """Resident bytes per file, less those of a mount that has listed nothing."""
    files, work = millions * 10**6, f"Daemon bytes per file, {millions} million"
    with serve([f"train/n{{{millions * 1000}}}/image_000{{1000}}.JPEG=100"], latency_ms=0) as bucket:
        with tools.mount("feedfs", bucket, run.scratch, ["--ttl", "-1"], cache_mib=millions * 4400) as mount:
            empty = mount.memory("VmRSS")
            assert sum(len(names) for _, _, names in os.walk(mount.path)) == files
            time.sleep(2)
            run.record(f"{work} listed", "feedfs", (mount.memory("VmRSS") - empty) / files)
            subprocess.run([BIN / "feedfs", "warm", mount.path], check=True, capture_output=True)
            # Reading some of them makes it a dataset, which has a cost per file too.
            folders = sorted(os.listdir(mount.path / "train"))
            epoch(mount.path, shuffled([f"train/{folder}/image_000000.JPEG" for folder in folders], 1))
            time.sleep(3 * millions)
            run.record(f"{work} cached", "feedfs", (mount.memory("VmRSS") - empty) / files)


def million(run: Run) -> None:
    per_file(run, 1)


def ten_million(run: Run) -> None:
    """It takes 45 GB of disk and as many inodes as files."""
    per_file(run, 10)


def renewal(run: Run) -> None:
    ttl = 3
    with serve(["train/class{100}/img{200}.jpg=20KB"]) as bucket:
        seconds = {}
        for flag in (-1, ttl):
            with run.mount("feedfs", bucket, ["--ttl", str(flag)]) as root:
                keys = keys_below(root)
                epoch(root, shuffled(keys, 0))
                with bucket.counting() as counted:
                    seconds[flag] = sum(paced(root, shuffled(keys, seed), 2000).seconds for seed in (1, 2, 3))
    work = "Warm epochs of over three TTLs"
    run.record(f"{work}, time ÷ that of --ttl -1", "feedfs", seconds[ttl] / seconds[-1])
    per_ttl = counted["lists"] / (seconds[ttl] / ttl)
    run.record(f"{work}, list requests per TTL ÷ a serial listing's", "feedfs", per_ttl / (len(keys) / 1000))
    run.record(f"{work}, single checks per read", "feedfs", counted["heads"] / (3 * len(keys)))


SCENARIOS = [listing, million, renewal]
