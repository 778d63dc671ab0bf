"""Cold reads and writes beside the peers, and on a machine that is short of something. The sides take turns."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tools
from bucket import BIN, Bucket, serve
from readers import epoch, keys_below, shuffled, streamed
from reading import control_group, memory_limit
from results import Run
from turns import Figures, record_medians, take_turns
from writing import GB, store

# The peers read at a steady rate, so they are stopped after this many seconds.
LIMIT = 4.0


def cold(run: Run) -> None:
    def read(tool: str) -> float:
        with run.mount(tool, bucket) as root:
            return epoch(root, shuffled(keys_below(root), 0), streamed, workers, LIMIT).mb_per_second

    def write(tool: str) -> float:
        with serve([], discard_writes=True) as empty, run.mount(tool, empty, [], writable=True) as root:
            return 1000 / store(empty, tool, root, ["0.pt"], GB, False)

    workers = 4
    with serve(["volumes/case{24}.npz=140MB"]) as bucket:
        take_turns(run, "140 MB cold (MB/s)", run.mounts, read)
    workers = 1
    with serve(["model.bin=2GB"]) as bucket:
        take_turns(run, "2 GB cold, in order (MB/s)", run.mounts, read)
    take_turns(run, "1 GB written and stored (MB/s)", [t for t in run.mounts if t in ("feedfs", "mount-s3")], write)


def data_loader(run: Run) -> None:
    """It needs `python` on PATH to have torch and litdata."""
    if subprocess.run(["python", "-c", "import litdata"], capture_output=True).returncode:
        print("litdata: NOT FOUND, so its scenario is left out", file=sys.stderr)
        return

    def load(bucket: Bucket, *arguments: object) -> float:
        command = ["python", Path(__file__).with_name("data_loader.py"), order, *arguments]
        variables = tools.environment(bucket, run.scratch) | {"AWS_ENDPOINT_URL": bucket.endpoint}
        # LitData's workers print errors as they end.
        output = subprocess.check_output(list(map(str, command)), env=variables, text=True, stderr=subprocess.DEVNULL)
        rate, size = output.splitlines()[-1].split()
        assert int(size) == 20_000 * 110_000
        return float(rate)

    def measure(tool: str) -> float:
        # A new bucket each time, since LitData stores its index among the files.
        with serve(["train/class{100}/img{200}.jpg=110KB"]) as bucket:
            if tool == "LitData":
                return load(bucket, "s3://sim/train", bucket.endpoint, run.scratch / f"litdata{time.monotonic_ns()}")
            with run.mount(tool, bucket, []) as root:
                return load(bucket, root / "train")

    for order in ("seeded", "unseeded"):
        take_turns(run, f"First epoch in a DataLoader, {order} (files/s)", ["feedfs", "LitData"], measure)


@contextmanager
def slow_disk(scratch: Path, bytes_per_second: int) -> Iterator[Path]:
    """It is mounted with `sync`, as if the page cache had taken in all that it can, which also makes the limit hold."""
    image, folder = scratch / "slow.img", scratch / "slow"
    folder.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-O", "^has_journal", image, "16G"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["mount", "-o", "loop,sync", image, folder], check=True)
    try:
        device = folder.stat().st_dev
        name = f"{os.major(device)}:{os.minor(device)}"
        old = ("blkio.throttle.write_bps_device", f"{name} {bytes_per_second}")
        with control_group("blkio", old, ("io.max", f"{name} wbps={bytes_per_second}")):
            yield folder
    finally:
        subprocess.run(["umount", folder], check=True)
        image.unlink()


def slow_cache(run: Run) -> None:
    def read(side: str) -> float:
        flags = ["--read-only", "--cache-size", "0" if side == "no cache" else "-1"]
        with tools.mount("feedfs", bucket, disk, flags) as mount:
            return epoch(mount.path, shuffled(keys_below(mount.path), 0), streamed, 4).mb_per_second

    with serve(["volumes/case{80}.npz=140MB"]) as bucket, slow_disk(run.scratch, 125 * 10**6) as disk:
        take_turns(run, "140 MB cold, with a cache disk of 125 MB/s (MB/s)", ["feedfs", "no cache"], read)


def small_container(run: Run) -> None:
    def measure() -> Figures:
        datasets = ["large/{64}.npz=70MB", "medium/{1000}.tfrecord=2800KB", "small/{10000}.jpg=110KB"]
        with serve(datasets, discard_writes=True) as bucket, memory_limit(1 << 30):
            with tools.mount("feedfs", bucket, run.scratch, []) as mount:
                for folder in ("large", "medium", "small"):
                    epoch(mount.path, shuffled(keys_below(mount.path, folder), 0), streamed, 32)
                store(bucket, "feedfs", mount.path, [f"{rank}.pt" for rank in range(8)], GB // 8, False)
                yield "In 1 GiB: 32 readers of each size of file and 8 writers, peak daemon MB", mount.memory() / 1e6
                time.sleep(20)
                yield "The same daemon after 20 idle seconds, MB", mount.memory("VmRSS") / 1e6

    record_medians(run, measure)


def shrinking(run: Run) -> None:
    with serve(["{300}/{1000}.txt=100"]) as bucket:
        with bucket.instant(), run.mount("feedfs", bucket, keep_cache=True) as root:
            subprocess.run([BIN / "feedfs", "warm", root], check=True, capture_output=True)
        began = time.monotonic()
        with run.mount("feedfs", bucket, cache_mib=16) as root:
            (root / "000/000.txt").read_bytes()
            seconds = time.monotonic() - began
    run.record("A mount and a first read with a smaller cache than its 300,000 entries, seconds", "feedfs", seconds)


SCENARIOS = [cold, data_loader, slow_cache, small_container, shrinking]
