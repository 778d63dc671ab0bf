"""Copying a dataset to local disk."""

import shutil
import subprocess
import time
from statistics import median

import tools
from bucket import Bucket, serve
from readers import drop_page_cache, keys_below
from results import Run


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


SCENARIOS = [stage]
