"""Writing checkpoints. The clock stops when the bucket holds every object, whenever `close` returned."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import tools
from bucket import Bucket, serve
from readers import MIB, epoch, keys_below, whole
from reading import fill, typical
from results import LOCAL, Run

NOISE = os.urandom(16 * MIB)
GB = 10**9


def saver(size: int, renames: bool, syncs: bool) -> Callable[[str], int]:
    def save(path: str) -> int:
        with open(path + ".tmp" * renames, "wb", buffering=0) as file:
            for start in range(0, size, len(NOISE)):
                file.write(memoryview(NOISE)[: size - start])
            if syncs:
                os.fsync(file.fileno())
        if renames:
            os.rename(path + ".tmp", path)
        return size

    return save


def store(bucket: Bucket, tool: str, root: Path, keys: list[str], size: int, renames: bool) -> float:
    """Seconds until all are stored. Up to 8 processes write at once."""
    began = time.monotonic()
    epoch(root, keys, saver(size, renames, syncs=tool == LOCAL), min(8, len(keys)))
    written = time.monotonic()
    if tool != "rclone":
        with bucket.instant():
            assert tool == LOCAL or all(bucket.size(key) == size for key in keys)
        return written - began
    # rclone uploads after the close. It is credited with the time that its last object arrived.
    counters, arrived = bucket.counters(), written
    while time.monotonic() - arrived < 1.5 or counters["bytes_written"] < size * len(keys):
        assert time.monotonic() - arrived < 60, "rclone has stopped uploading"
        time.sleep(0.02)
        if (now := bucket.counters())["writes"] != counters["writes"] or now["bytes_written"] != counters[
            "bytes_written"
        ]:
            counters, arrived = now, time.monotonic()
    with bucket.instant():
        assert all(bucket.size(key) == size for key in keys)
    return arrived - began


def checkpoints(run: Run) -> None:
    works = [
        ("1 GB written and stored", 1, GB, False),
        ("1 GB written, renamed and stored", 1, GB, True),
        ("8 ranks, 250 MB each, stored", 8, GB // 4, False),
    ]
    run.local.mkdir()
    for work, count, size, renames in works:
        # Mountpoint cannot rename in an ordinary bucket, and the simulated one takes no writes from gcsfuse.
        for tool in (t for t in [LOCAL, *run.mounts] if t != "gcsfuse" and not (renames and t == "mount-s3")):
            times = []
            for _ in range(3):
                with serve([], discard_writes=True) as bucket, run.mount(tool, bucket, [], writable=True) as root:
                    times.append(store(bucket, tool, root, [f"{n}.pt" for n in range(count)], size, renames))
            run.record(f"{work} (MB/s)", tool, count * size / 1e6 / median(times))


def giant(run: Run) -> None:
    with serve([], discard_writes=True) as bucket, tools.mount("feedfs", bucket, run.scratch, []) as mount:
        seconds = store(bucket, "feedfs", mount.path, ["model.pt"], 10 * GB, False)
        run.record("10 GB written and stored (MB/s)", "feedfs", 10_000 / seconds)
        run.record("10 GB written and stored, peak daemon MB", "feedfs", mount.memory() / 1e6)


def writable(run: Run) -> None:
    with serve(["train/class{20}/img{250}.jpg=110KB"], run.local) as bucket:
        keys = keys_below(run.local)
        for tool in [LOCAL, *run.mounts]:
            with run.mount(tool, bucket, [], writable=True) as root:
                fill(bucket, root, keys)
                done = typical(root, keys * 4, whole, 8)
            run.record("110 KB from RAM, writable mount (files/s)", tool, done.files_per_second)


SCENARIOS = [checkpoints, giant, writable]
