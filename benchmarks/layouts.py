"""Models, tables and token files, cold. `python` on PATH must have the libraries that `consumers.py` names."""

import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import tools
from bucket import Bucket, serve
from consumers import TABLES
from readers import drop_page_cache, epoch, ranges, tensors
from results import Run
from turns import Figures, compare, take_turns

MODULE = Path(__file__).parent.parent / "python"
TORCH = "torch,safetensors.torch"
ARROW = "pyarrow.dataset,pyarrow.parquet,pandas"
STREAMER = "runai_model_streamer"


def has(library: str) -> bool:
    is_found = subprocess.run(["python", "-c", f"import {library}"], capture_output=True).returncode == 0
    if not is_found:
        print(f"{library}: NOT FOUND, so it is left out", file=sys.stderr)
    return is_found


def consume(run: Run, bucket: Bucket, *arguments: object, ranks: int = 1, launcher: Sequence[str] = ()) -> float:
    """The seconds that the slowest rank took."""
    command = [*launcher, "python", str(Path(__file__).with_name("consumers.py")), *map(str, arguments)]
    variables = tools.environment(bucket, run.scratch) | {"AWS_ENDPOINT_URL": bucket.endpoint}
    variables |= {"PYTHONPATH": str(MODULE), "OMP_NUM_THREADS": "1"}
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)
    with ExitStack() as stack:
        processes = [stack.enter_context(start()) for _ in range(ranks)]
        for process in processes:
            assert process.stdout and process.stdout.readline() == "ready\n"
        for process in processes:
            print(file=process.stdin, flush=True)
        return max(float(process.communicate()[0]) for process in processes)


def upload(run: Run, bucket: Bucket, libraries: str, maker: str) -> int:
    """Puts real files in the bucket's folder `data`, and returns their size."""
    run.local.mkdir()
    consume(run, bucket, libraries, maker, run.local)
    with bucket.instant(), run.mount("feedfs", bucket, []) as root:
        shutil.copytree(run.local, root / "data")
    return sum(path.stat().st_size for path in run.local.iterdir())


def model(run: Run) -> None:
    def load(side: str) -> float:
        if side.startswith("streamer"):
            settings = [f"RUNAI_STREAMER_CONCURRENCY={side.split()[-1]}", "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING=0"]
            libraries = f"{TORCH},{STREAMER}"
            return consume(run, bucket, libraries, "stream_model", "s3://sim/data", launcher=["env", *settings])
        if side == "unprivileged":
            with tools.unprivileged_mount(bucket, run.scratch) as (root, launcher):
                return consume(run, bucket, TORCH, "load_model", root / "data", launcher=launcher)
        with run.mount(side, bucket, []) as root:
            return consume(run, bucket, TORCH, "load_model", root / "data")

    def load_by_ranks(side: str) -> Figures:
        staging = 0.0
        with ExitStack() as stack, bucket.counting() as counted:
            if side == "feedfs":
                folder = stack.enter_context(run.mount(side, bucket, [])) / "data"
            else:
                folder = run.scratch / "staged"
                stack.callback(shutil.rmtree, folder)
                command = tools.copy_command("feedfs", bucket.endpoint, "data/", folder, False)
                began = time.monotonic()
                subprocess.run(command, env=tools.environment(bucket, run.scratch), check=True, capture_output=True)
                staging = time.monotonic() - began
            seconds = staging + consume(run, bucket, TORCH, "load_model", folder, ranks=4)
        yield "4 ranks load that model, seconds", seconds
        yield "4 ranks load that model, bytes fetched ÷ size", counted["bytes"] / size

    streamers = ["streamer 8", "streamer 32"] if has(STREAMER) else []
    with serve([]) as bucket:
        size = upload(run, bucket, TORCH, "make_model")
        sides = ["feedfs", "unprivileged", *streamers]
        take_turns(run, "A 2 GB model in 3 shards (MB/s)", sides, lambda side: size / 1e6 / load(side))
        compare(run, ["feedfs", "staged"], load_by_ranks)


def mapped(run: Run) -> None:
    def read(tool: str) -> float:
        with run.mount(tool, bucket) as root:
            return epoch(root, ["model.bin"], tensors, 1).mb_per_second

    def scatter(tool: str) -> float:
        with run.mount(tool, bucket) as root:
            return epoch(root, ["model.bin"], ranges(400, 100_000), 1).mb_per_second

    # rclone's parallel streams take more memory under mmap than many machines have.
    sides = [tool for tool in run.mounts if tool != "rclone"]
    with serve(["model.bin=2GB"]) as bucket:
        take_turns(run, "2 GB cold, mmap out of order (MB/s)", sides, read)
        take_turns(run, "2 GB cold, 400 ranges of 100 KB (MB/s)", sides, scatter)


def column(run: Run) -> None:
    def read(path: str, tables: int, side: str) -> Figures:
        work = f"A Parquet column of 3.6% in {tables} of {TABLES} files"
        library, *flags = side.split()
        with run.mount("feedfs", bucket, flags) as root, bucket.counting() as counted:
            libraries = "polars" if side == "polars" else ARROW
            source = "sim" if side == "s3" else root
            yield f"{work}, seconds", consume(run, bucket, libraries, "read_column", library, f"{source}/{path}")
            # What is fetched ahead may end after the reader.
            time.sleep(0.5)
        yield f"{work}, fetched ÷ its size", counted["bytes"] / (size / 28 * tables / TABLES)

    sides = ["s3", "pyarrow", "pyarrow --ttl 60", "pandas", *(["polars"] if has("polars") else [])]
    with serve([]) as bucket:
        size = upload(run, bucket, ARROW, "make_tables")
        compare(run, sides, partial(read, "data/part-1.parquet", 1))
        compare(run, sides, partial(read, "data", TABLES))


def windows(run: Run) -> None:
    def read(side: str) -> float:
        count = 20_000 if side == "announced" else 200
        with run.mount("feedfs", bucket, [], cache_mib=2000) as root:
            drop_page_cache()
            return count / consume(run, bucket, "numpy,feedfs", "read_windows", root / "train.bin", count, side)

    with serve(["train.bin=12000MiB"]) as bucket:
        take_turns(run, "Token windows in a file 6x the cache (windows/s)", ["announced", "unannounced"], read)


SCENARIOS = [model, mapped, column, windows]
