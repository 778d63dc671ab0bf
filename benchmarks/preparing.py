"""Making many small files through a mount, until the bucket holds them."""

import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

from bucket import BIN, Bucket, serve
from results import Run
from turns import take_turns
from writing import store

BULK = ["--write-back", "*"]


def unpack(run: Run) -> None:
    def run_in_mount(command: str, tool: str) -> float:
        with serve([]) as bucket, run.mount(tool, bucket, []) as root:
            return 500 / time_until_stored(command, root, bucket, 500)

    def write(tool: str) -> float:
        with serve([], discard_writes=True) as bucket, run.mount(tool, bucket, []) as root:
            return 2000 / store(bucket, tool, root, [f"{n}.jpg" for n in range(2000)], 20_000, False)

    for command in commands(run, "tree/{5}/{100}.jpg=20KB"):
        take_turns(run, f"{command.split()[0]} of 20 KB files (files/s)", ["feedfs"], partial(run_in_mount, command))
    take_turns(run, "8 writers of 20 KB files in one folder (files/s)", ["feedfs"], write)


def bulk(run: Run) -> None:
    def run_in_mount(command: str, tool: str) -> float:
        with serve([]) as bucket, run.mount(tool, bucket, BULK, writable=True) as root:
            return 5000 / time_until_stored(command, root, bucket, 5000)

    def remove(tool: str) -> float:
        with serve(["tree/{40}/{500}.jpg=20KB"]) as bucket, run.mount(tool, bucket, BULK) as root:
            seconds = time_until_stored("rm -r tree", root, bucket, 0)
            subprocess.run([BIN / "feedfs", "sync", root], check=True)
            assert bucket.counters()["writes"] >= 20_000 and not list(root.iterdir())
        return 20_000 / seconds

    sides = [tool for tool in run.mounts if tool in ("feedfs", "rclone")]
    for command in commands(run, "tree/{25}/{200}.jpg=20KB"):
        work = f"Write-back, {command.split()[0]} of 20 KB files (files/s)"
        take_turns(run, work, sides if command.startswith("tar") else ["feedfs"], partial(run_in_mount, command))
    take_turns(run, "Write-back, rm -r (files/s)", ["feedfs"], remove)


def commands(run: Run, dataset: str) -> list[str]:
    with serve([dataset], run.local):
        tar, zip_ = (shutil.make_archive(str(run.local / "tree"), kind, run.local, "tree") for kind in ("tar", "zip"))
    return [f"tar -xf {tar}", f"unzip -q {zip_}", f"cp -r {run.local}/tree ."]


def time_until_stored(command: str, root: Path, bucket: Bucket, files: int) -> float:
    began = time.monotonic()
    subprocess.run(command.split(), cwd=root, check=True)
    subprocess.run(["sync", root], check=True)
    while bucket.counters()["bytes_written"] < files * 20_000:
        assert time.monotonic() - began < 600, "the files never reached the bucket"
        time.sleep(0.02)
    return time.monotonic() - began


SCENARIOS = [unpack, bulk]
