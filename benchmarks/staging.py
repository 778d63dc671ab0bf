"""Copying a dataset to local disk, and back."""

import shutil
import subprocess
import time
from functools import partial
from pathlib import Path
from statistics import median

import tools
from bucket import BIN, Bucket, serve
from readers import drop_page_cache, keys_below
from results import Run
from turns import Figures, compare


def copy(run: Run, tool: str, bucket: Bucket, folder: str = "", checks: bool = False) -> tuple[int, int, float]:
    """The files and bytes that arrived, and the seconds that it took."""
    to = run.scratch / "copy"
    drop_page_cache()
    began = time.monotonic()
    command = tools.copy_command(tool, bucket.endpoint, folder, to, checks)
    subprocess.run(command, env=tools.environment(bucket, run.scratch), check=True, capture_output=True)
    seconds = time.monotonic() - began
    sizes = [(to / key).stat().st_size for key in keys_below(to) if not key.startswith(".")]
    shutil.rmtree(to)
    return len(sizes), sum(sizes), seconds


def stage(run: Run) -> None:
    copiers = ["feedfs", *(tool for tool in tools.COPIERS if tool in run.peers)]
    works = [
        ("Staging 20,000 x 110 KB, no MD5s (files/s)", "{10}/class{10}/img{200}.jpg=110KB", False),
        ("Staging 20,000 x 110 KB with MD5s (files/s)", "{10}/class{10}/img{200}.jpg=110KB", True),
        ("Staging 24 x 140 MB (MB/s)", "0/case{24}.npz=140MB", False),
    ]
    for work, dataset, md5 in works:
        with serve([dataset, *["--md5"] * md5]) as bucket:
            rates: dict[str, list[float]] = {tool: [] for tool in copiers}
            # The AWS CLI is slow and steady, so it copies a tenth of the small files, once.
            for tool in [*copiers, *(tool for tool in copiers * 2 if tool != "aws")]:
                files, size, seconds = copy(run, tool, bucket, "0/" * (tool == "aws"), md5)
                assert files in (24, 2000 if tool == "aws" else 20_000)
                rates[tool].append((files if "files/s" in work else size / 1e6) / seconds)
        for tool, each in rates.items():
            run.record(work, tool, median(each))


def upload_command(tool: str, url: str, folder: Path, is_rerun: bool) -> list[str]:
    """s5cmd's `cp` is its fastest way to send, and only its `sync` leaves out what is there."""
    if tool == "feedfs":
        return [str(BIN / "feedfs"), "stage", str(folder), "s3://sim/up", "--endpoint-url", url]
    verb = "sync" if is_rerun else "cp"
    return [tool, "--endpoint-url", url, "--log", "error", verb, "--concurrency", "16", f"{folder}/", "s3://sim/up/"]


def upload(run: Run, files: str, unit: str, tool: str) -> Figures:
    """Sends the local folder to an empty bucket, and then once more."""
    keys = keys_below(run.local)
    size = sum((run.local / key).stat().st_size for key in keys)
    with serve([], discard_writes=True) as bucket:

        def seconds(is_rerun: bool) -> float:
            command = upload_command(tool, bucket.endpoint, run.local, is_rerun)
            # Every turn begins with the files on disk only.
            drop_page_cache()
            began = time.monotonic()
            subprocess.run(command, env=tools.environment(bucket, run.scratch), check=True, capture_output=True)
            return time.monotonic() - began

        with bucket.counting() as first:
            amount = len(keys) if unit == "files/s" else size / 1e6
            yield f"Uploading {files} ({unit})", amount / seconds(is_rerun=False)
        assert first["bytes_written"] >= size
        if unit == "files/s":
            with bucket.counting() as again:
                yield f"Uploading {files} again, unchanged (files/s)", len(keys) / seconds(is_rerun=True)
            assert tool != "feedfs" or again["writes"] + again["heads"] == 0


def stage_up(run: Run) -> None:
    sides = ["feedfs", *(tool for tool in ["s5cmd"] if tool in run.peers)]
    works = [
        ("20,000 x 20 KB", "{10}/class{10}/img{200}.jpg=20KB", "files/s"),
        ("24 x 140 MB", "case{24}.npz=140MB", "MB/s"),
    ]
    for files, dataset, unit in works:
        with serve([dataset], run.local):
            compare(run, sides, partial(upload, run, files, unit))
        run.clear()


SCENARIOS = [stage, stage_up]
