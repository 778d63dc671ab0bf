"""Reading through a read-only mount with `--ttl -1`: warm from RAM, warm from the cache disk, and cold."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median

from bucket import Bucket, serve
from readers import (
    Epoch,
    Read,
    drop_page_cache,
    epoch,
    keys_below,
    ranges,
    shuffled,
    streamed,
    tensors,
    unbuffered,
    whole,
)
from results import LOCAL, Run

# A peer that takes longer than this over a warm epoch is judged by its rate so far.
LIMIT = 3.0


def fill(bucket: Bucket, root: Path, keys: Sequence[str], read: Read = whole, workers: int = 8) -> None:
    """Two passes, since some tools finish caching a file only after it is closed."""
    with bucket.instant():
        keys_below(root)
        for seed in (100, 101):
            epoch(root, shuffled(keys, seed), read, workers)


def typical(
    root: Path, keys: Sequence[str], read: Read, workers: int, before: Callable[[], None] = lambda: None
) -> Epoch:
    """The median of five epochs."""
    epochs = []
    for seed in range(5):
        before()
        epochs.append(epoch(root, shuffled(keys, seed), read, workers, LIMIT))
    middle = median(each.mb_per_second for each in epochs)
    return next(each for each in epochs if each.mb_per_second == middle)


def small(run: Run) -> None:
    with serve(["train/class{20}/img{500}.jpg=110KB"], run.local) as bucket:
        keys = keys_below(run.local)
        for tool in [LOCAL, *run.mounts]:
            with run.mount(tool, bucket, keep_cache=True) as root:
                fill(bucket, root, keys)
                run.record("110 KB from RAM (files/s)", tool, typical(root, keys * 4, whole, 8).files_per_second)
                done = typical(root, keys * 4, unbuffered, 8)
                run.record("110 KB from RAM, unbuffered (files/s)", tool, done.files_per_second)
                done = typical(root, keys, whole, 8, drop_page_cache)
                run.record("110 KB from the cache disk, page cache dropped (files/s)", tool, done.files_per_second)
            drop_page_cache()
            with run.mount(tool, bucket) as root, bucket.counting() as counted:
                done = epoch(root, shuffled(keys, 9), limit=2 * LIMIT)
            run.record("110 KB after a remount (files/s)", tool, done.files_per_second)
            if tool != LOCAL:
                run.record("110 KB after a remount, bytes fetched ÷ read", tool, counted["bytes"] / done.size)


@contextmanager
def control_group(controller: str, old: tuple[str, str], new: tuple[str, str]) -> Iterator[None]:
    """Puts this process, and so those that it starts, in a group beneath its own.

    `old` and `new` are the file of its limit and what to write there, in version 1 and 2 of control groups.
    """
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    groups = {name: group.lstrip("/") for _, name, group in lines}
    root, (file, limit) = (controller, old) if controller in groups else ("", new)
    own = Path("/sys/fs/cgroup", root, groups[root])
    group = own / f"feedfs-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / file).write_text(limit)
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (own / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


def memory_limit(size: int) -> AbstractContextManager[None]:
    return control_group("memory", ("memory.limit_in_bytes", str(size)), ("memory.max", str(size)))


def beyond_ram(run: Run) -> None:
    with serve(["train/class{20}/img{1000}.jpg=110KB"], run.local) as bucket:
        keys = keys_below(run.local)
        # The other peers are several times slower from the cache disk, and need more memory than this.
        for tool in (tool for tool in [LOCAL, *run.mounts] if tool not in ("rclone", "s3fs")):
            drop_page_cache()
            with memory_limit(700 * 10**6), run.mount(tool, bucket) as root:
                fill(bucket, root, keys)
                os.sync()
                done = typical(root, keys, whole, 8)
            run.record("110 KB from the cache disk, dataset 3x RAM (files/s)", tool, done.files_per_second)


def medium(run: Run) -> None:
    with serve(["images/{#1200}.jpg=512KiB..3MiB"], run.local) as bucket:
        keys = keys_below(run.local)
        for tool in [LOCAL, *run.mounts]:
            with run.mount(tool, bucket) as root:
                fill(bucket, root, keys)
                run.record("0.5-3 MiB from RAM (MB/s)", tool, typical(root, keys * 3, whole, 8).mb_per_second)


def large(run: Run) -> None:
    with serve(["volumes/case{24}.npz=140MB"], run.local) as bucket:
        keys = keys_below(run.local)
        for tool in [LOCAL, *run.mounts]:
            with run.mount(tool, bucket) as root:
                fill(bucket, root, keys, streamed, 4)
                run.record("140 MB from RAM (MB/s)", tool, typical(root, keys * 2, streamed, 4).mb_per_second)
                done = typical(root, keys, streamed, 4, drop_page_cache)
                run.record("140 MB from the cache disk (MB/s)", tool, done.mb_per_second)


def huge(run: Run) -> None:
    with serve(["model.bin=2GB"], run.local) as bucket:
        for tool in [LOCAL, *run.mounts]:
            with run.mount(tool, bucket) as root:
                drop_page_cache()
                done = epoch(root, ["model.bin"], ranges(400, 1 << 20), 1)
            run.record("2 GB cold, 400 ranges of 1 MiB (MB/s)", tool, done.mb_per_second)


def mixed(run: Run) -> None:
    with serve(["train/{4000}.jpg=110KB", "weights/model.bin=1GB"], run.local) as bucket:
        for tool in [LOCAL, *run.mounts]:
            with run.mount(tool, bucket) as root:
                fill(bucket, root, keys_below(run.local, "train"))
                fill(bucket, root, ["weights/model.bin"], streamed, 1)
                done = typical(root, ["weights/model.bin"], tensors, 1)
                run.record("Small files, then a warm mmap of 1 GB (MB/s)", tool, done.mb_per_second)


SCENARIOS = [small, beyond_ram, medium, large, huge, mixed]
