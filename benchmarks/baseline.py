"""This build beside another, which is on PATH as `feedfs-baseline`. The two take turns, and each figure is a median."""

from functools import partial

import tools
from bucket import serve
from readers import epoch, header, keys_below, shuffled, streamed, walk, whole
from reading import typical
from results import Run
from turns import Figures, compare
from writing import GB, store


def small_files(run: Run, tool: str) -> Figures:
    for kind, flags in [("read-only", ["--read-only"]), ("writable", [])]:
        with serve(["train/class{20}/img{400}.jpg=110KB"]) as bucket, run.mount(tool, bucket, flags) as root:
            keys = keys_below(root)
            yield f"110 KB cold, {kind} (files/s)", epoch(root, shuffled(keys, 1)).files_per_second
            yield f"110 KB from RAM, {kind} (files/s)", typical(root, keys * 2, whole, 8).files_per_second


def names(run: Run, tool: str) -> Figures:
    with serve(["index.h5=1MB", "train/{200}/{500}.jpg=1KB"]) as bucket, run.mount(tool, bucket, ()) as root:
        yield "Cold walk of 100,000 files (files/s)", walk(root / "train").files_per_second
        yield "The same walk again (files/s)", walk(root / "train").files_per_second
        yield "A loop that reopens one file (opens/s)", epoch(root, ["index.h5"] * 10**6, header, 1, 5).files_per_second


def large_files(run: Run, tool: str) -> Figures:
    with serve(["volumes/case{16}.npz=140MB"]) as bucket, run.mount(tool, bucket, ()) as root:
        keys = keys_below(root)
        yield "140 MB cold (MB/s)", epoch(root, keys, streamed, 4).mb_per_second
        yield "140 MB from RAM (MB/s)", typical(root, keys * 2, streamed, 4).mb_per_second


def checkpoints(run: Run, tool: str) -> Figures:
    works = [
        ("1 GB written and stored (MB/s)", ["0.pt"], GB, False),
        ("1 GB written, renamed and stored (MB/s)", ["0.pt"], GB, True),
        ("8 ranks, 250 MB each, stored (MB/s)", [f"{n}.pt" for n in range(8)], GB // 4, False),
        ("100 files of 1 MB, written, renamed and stored (MB/s)", [f"{n}.pt" for n in range(100)], 10**6, True),
    ]
    for work, keys, size, renames in works:
        with serve([], discard_writes=True) as bucket, run.mount(tool, bucket, ()) as root:
            yield work, len(keys) * size / 1e6 / store(bucket, tool, root, keys, size, renames)


def baseline(run: Run) -> None:
    assert tools.BASELINE in run.peers, f"pass --peers {tools.BASELINE}, and put that program on PATH"
    for measure in (small_files, names, large_files, checkpoints):
        compare(run, ["feedfs", tools.BASELINE], partial(measure, run))
