"""A large machine, measured on a small one, and what each byte and file costs. Each figure is the median of three runs.

A link that is 40 times slower keeps 40 times fewer bytes moving with the same requests in flight. So the scaled figures
find every cap on those, and say nothing of contention between cores.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

import tools
from bucket import CLOUD, Bucket, serve
from machines import sampled
from readers import FORK, MIB, drop_page_cache, epoch, keys_below, shuffled, streamed, whole
from results import Run
from turns import Figures, record_medians
from writing import GB, store

FACTOR = 40
SLOWED: dict[str, Any] = {
    "latency_ms": CLOUD["latency_ms"] * FACTOR,
    "connection_mbps": CLOUD["connection_mbps"] / FACTOR,
}
SECONDS = 45
# A rate has been reached when it has held for this long.
STRETCH = 10


def reached(moved: Callable[[], int], is_over: Callable[[], bool] = lambda: False) -> float:
    """Scaled GB/s."""
    began, counts = time.monotonic(), [moved()]
    while len(counts) <= SECONDS and not (is_over() and len(counts) > STRETCH):
        time.sleep(max(0.0, began + len(counts) - time.monotonic()))
        counts.append(moved())
    return max(late - early for early, late in zip(counts, counts[STRETCH:], strict=False)) / STRETCH * FACTOR / GB


@contextmanager
def reading(root: Path, keys: Sequence[str], workers: int) -> Iterator[Callable[[], int]]:
    """Yields a function that tells how many bytes the readers have had."""
    counts = FORK.RawArray("q", workers)

    def work(worker: int) -> None:
        buffer = bytearray(MIB)
        for key in keys[worker::workers]:
            with open(root / key, "rb", buffering=0) as file:
                while length := file.readinto(buffer):
                    counts[worker] += length

    processes = [FORK.Process(target=work, args=(worker,)) for worker in range(workers)]
    for process in processes:
        process.start()
    try:
        yield lambda: sum(counts[:])
        assert not any(process.exitcode for process in processes), "a reader has failed"
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def scaled_reads(run: Run, work: str, dataset: str, workers: int, flags: Sequence[str] = ()) -> None:
    def measure() -> Figures:
        with serve([dataset], **SLOWED) as bucket, tools.mount("feedfs", bucket, run.scratch, flags) as mount:
            keys = sampled(keys_below(mount.path), 0, 0, 1)
            with reading(mount.path, keys, workers) as moved:
                yield f"Scaled, {work} (GB/s)", reached(moved)
            yield f"Scaled, {work}, peak daemon MB", mount.memory() / 1e6

    record_medians(run, measure)


def scaled_large(run: Run) -> None:
    scaled_reads(run, "150 MB files, 32 readers", "train/{2000}.npz=150MB", 32)


def scaled_medium(run: Run) -> None:
    scaled_reads(run, "2.8 MB files, 64 readers", "train/{30000}.tfrecord=2800KB", 64)


def scaled_huge(run: Run) -> None:
    scaled_reads(run, "one 60 GB file, one reader", "model.bin=60GB", 1)


def scaled_uncached(run: Run) -> None:
    scaled_reads(run, "one 60 GB file with no cache", "model.bin=60GB", 1, ["--cache-size", "0"])


def scaled_checkpoint(run: Run) -> None:
    def measure() -> Figures:
        with serve([], discard_writes=True, **SLOWED) as bucket, run.mount("feedfs", bucket, ()) as root:
            keys = [f"{rank}.pt" for rank in range(8)]
            saving = Thread(target=store, args=(bucket, "feedfs", root, keys, 2 * GB, False))
            saving.start()
            rate = reached(lambda: bucket.counters()["bytes_written"], lambda: not saving.is_alive())
            saving.join()
            with bucket.instant():
                assert all(bucket.size(key) == 2 * GB for key in keys)
        yield "Scaled, a checkpoint from 8 ranks (GB/s)", rate

    record_medians(run, measure)


def cpu_seconds(pid: int | str) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cpu(run: Run) -> None:
    def cold(bucket: Bucket, work: Callable[[Path, list[str]], object]) -> float:
        drop_page_cache()
        with tools.mount("feedfs", bucket, run.scratch, ["--read-only"]) as mount:
            keys = shuffled(keys_below(mount.path), 1)
            before = cpu_seconds(mount.pid)
            work(mount.path, keys)
            # The cache is written beside the reads, and so may end after them.
            time.sleep(1)
            return cpu_seconds(mount.pid) - before

    def measure() -> Figures:
        with serve(["volumes/case{40}.npz=140MB"]) as bucket:
            seconds = cold(bucket, partial(epoch, read=streamed, workers=4))
        yield "Daemon CPU for a cold GB of large files, seconds", seconds / (40 * 0.14)
        with serve(["train/class{100}/img{400}.jpg=110KB"]) as bucket:
            seconds = cold(bucket, epoch)
        yield "Daemon CPU for a cold 110 KB file, µs", seconds / 40_000 * 1e6

    record_medians(run, measure)


def threads(pid: int) -> dict[tuple[str, str], float]:
    """The seconds that each has run, by its name and number."""
    seconds = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            seconds[(task / "comm").read_text().strip(), task.name] = cpu_seconds(f"{pid}/task/{task.name}")
    return seconds


def all_cores(run: Run) -> None:
    """The usual link, with as many readers as the cores can feed. A thread that has no twin limits a larger machine."""

    def measure(work: str, dataset: str, flags: list[str]) -> Figures:
        with serve([dataset]) as bucket, tools.mount("feedfs", bucket, run.scratch, flags) as mount:
            keys = sampled(keys_below(mount.path), 0, 0, 1)
            before = cpu_seconds(mount.pid)
            done = epoch(mount.path, keys, streamed if "MB" in work else whole, 2 * cores, 5)
            seconds = cpu_seconds(mount.pid) - before
            by_thread = threads(mount.pid)
        unit, rate = ("MB/s", done.mb_per_second) if "MB" in work else ("files/s", done.files_per_second)
        yield f"All cores, {work} ({unit})", rate
        yield f"All cores, {work}, cores that the daemon uses", seconds / done.seconds
        for name in ("prefetch", "cache-keeper"):
            own = sum(spent for (thread, _), spent in by_thread.items() if thread == name)
            yield f"All cores, {work}, % of that in the thread {name}", 100 * own / seconds

    cores = len(os.sched_getaffinity(0))
    for work, dataset, flags in [
        ("150 MB files", "train/{400}.npz=150MB", []),
        ("150 MB files with no cache", "train/{1000}.npz=150MB", ["--cache-size", "0"]),
        ("2.8 MB files", "train/{20000}.tfrecord=2800KB", []),
        ("110 KB files", "train/{200}/{1000}.jpg=110KB", []),
    ]:
        record_medians(run, partial(measure, work, dataset, flags))


SCENARIOS = [scaled_large, scaled_medium, scaled_huge, scaled_uncached, scaled_checkpoint, cpu, all_cores]
