"""First epochs, and datasets larger than the cache. Here feedfs runs with no flags but the cache's size."""

import random
import subprocess
import time
from statistics import mean, median

from bucket import BIN, serve
from readers import drop_page_cache, epoch, header, keys_below, paced, shuffled, streamed, whole, with_label
from results import Run
from staging import copy

IMAGES = "train/class{100}/img{200}.jpg=110KB"
IMAGE_KEYS = [f"train/class{folder:02}/img{file:03}.jpg" for folder in range(100) for file in range(200)]
DATASET_MIB = 20_000 * 110_000 >> 20
# The peers read a cold dataset at a steady rate, so they are stopped after this many seconds.
LIMIT = 12.0
# The bucket counts bytes as it sends them, so what is still on its way needs a moment.
SETTLE = 3.0


def first(run: Run) -> None:
    """What keeps the cores busy is noisy, and so is the median of three runs."""

    def epoch_rate(tool: str, listed: bool) -> float:
        with run.mount(tool, bucket, []) as root:
            if listed:
                with bucket.instant():
                    keys_below(root)
            return epoch(root, shuffled(IMAGE_KEYS, 1), limit=1e9 if tool == "feedfs" else LIMIT).files_per_second

    def copy_rate(tool: str) -> float:
        files, _, seconds = copy(run, tool, bucket)
        assert files == len(IMAGE_KEYS)
        return files / seconds

    with serve([IMAGES]) as bucket:
        for tool in run.mounts:
            for listed in (False, True):
                work = f"First epoch of 20,000 x 110 KB, {'after' if listed else 'without'} a listing (files/s)"
                run.record(work, tool, median(epoch_rate(tool, listed) for _ in range(3 if tool == "feedfs" else 1)))
        work = "Only copying them, beside the feedfs epoch (files/s)"
        run.record(work, "feedfs", run.rows["First epoch of 20,000 x 110 KB, without a listing (files/s)"]["feedfs"])
        for tool in (tool for tool in ("s5cmd", "rclone") if tool in run.peers):
            run.record(work, tool, median(copy_rate(tool) for _ in range(3)))


def compute(run: Run) -> None:
    keys = shuffled(IMAGE_KEYS, 1)
    with serve([IMAGES], run.local):
        drop_page_cache()
        local = paced(run.local, keys, 400).seconds
    with serve([IMAGES, "test/class{100}/img{100}.jpg=110KB"], total_mbps=4 * 400 * 0.11) as bucket:
        for announced in (False, True):
            with run.mount("feedfs", bucket, []) as root, bucket.counting() as counted:
                began = time.monotonic()
                if announced:
                    command = [str(BIN / "feedfs"), "warm", str(root), "--order", "-"]
                    subprocess.run(command, input="\n".join(keys), text=True, check=True, stdout=subprocess.DEVNULL)
                done = paced(root, keys, 400)
                seconds = time.monotonic() - began
                time.sleep(SETTLE)
            work = f"First epoch at 400 samples/s{', with --order' if announced else ''}"
            run.record(f"{work}, time ÷ local disk's", "feedfs", seconds / local)
            run.record(f"{work}, bytes fetched ÷ read", "feedfs", counted["bytes"] / done.size)


def detection(run: Run) -> None:
    trees = ["images/train/{3000}.jpg=500KiB..3MiB", "labels/train/{3000}.json=1KB..8KB", "index.json=60MB"]
    keys = shuffled([f"images/train/{file:04}.jpg" for file in range(3000)], 1)
    with serve([*trees, "images/val/{1000}.jpg=500KiB..3MiB", "labels/val/{1000}.json=1KB..8KB"]) as bucket:
        for tool in run.mounts:
            with run.mount(tool, bucket, []) as root:
                whole(f"{root}/index.json")
                done = epoch(root, keys, with_label, limit=1e9 if tool == "feedfs" else LIMIT)
            run.record("First epoch of 0.5-3 MiB images with labels (MB/s)", tool, done.mb_per_second)


def shards(run: Run) -> None:
    keys = [f"shards/{shard:03}.tar" for shard in range(120)]
    with serve(["shards/{120}.tar=20MB..40MB"]) as bucket:
        for tool in run.mounts:
            with run.mount(tool, bucket, [], cache_mib=1024) as root:
                done = epoch(root, keys, streamed, 2, 1e9 if tool == "feedfs" else LIMIT)
            run.record("First epoch of 30 MB shards in name order, 3.4x the cache (MB/s)", tool, done.mb_per_second)


def oversized(run: Run) -> None:
    """The page cache is dropped between epochs, as it would be if the dataset were also larger than RAM."""
    with serve([IMAGES]) as bucket:
        for times in (2, 6):
            for tool in (tool for tool in run.mounts if tool == "feedfs" or (tool == "gcsfuse" and times == 2)):
                with run.mount(tool, bucket, [], cache_mib=DATASET_MIB // times) as root:
                    with bucket.instant():
                        epoch(root, shuffled(keys_below(root), 0))
                    epochs, fetched = [], 0
                    for seed in (1, 2) if tool == "feedfs" else (1,):
                        drop_page_cache()
                        with bucket.counting() as counted:
                            epochs.append(epoch(root, shuffled(IMAGE_KEYS, seed)))
                        fetched += counted["bytes"]
                work = f"Dataset {times}x the cache, later epochs"
                run.record(f"{work} (files/s)", tool, mean(each.files_per_second for each in epochs))
                run.record(f"{work}, share refetched", tool, fetched / sum(each.size for each in epochs))
                run.record(f"{work}, share of reads that wait", tool, mean(each.waits / each.files for each in epochs))


def distributed(run: Run) -> None:
    with serve([IMAGES]) as bucket:
        with run.mount("feedfs", bucket, [], cache_mib=DATASET_MIB // 2) as root:
            ratios = []
            for seed in range(6):
                drop_page_cache()
                with bucket.counting() as counted:
                    done = epoch(root, shuffled(IMAGE_KEYS, seed)[::8])
                ratios.append(counted["bytes"] / done.size)
        work = "A fresh eighth per epoch, dataset 2x the cache"
        run.record(f"{work}, first epoch, bytes fetched ÷ read", "feedfs", ratios[0])
        run.record(f"{work}, next five, bytes fetched ÷ read", "feedfs", mean(ratios[1:]))
        with run.mount("feedfs", bucket, []) as root, bucket.counting() as counted:
            done = epoch(root, shuffled(IMAGE_KEYS, 0)[::64])
            time.sleep(SETTLE)
        run.record("One epoch as one node of 64, bytes fetched ÷ read", "feedfs", counted["bytes"] / done.size)


def glance(run: Run) -> None:
    few = [f"small/{file:07}.bin" for file in random.Random(1).sample(range(10**7), k=10)]
    works = [
        ("Ten 1 MB files of ten million", few, whole),
        ("512 bytes of each of 100 files of 500 MB", [f"large/{file:02}.bin" for file in range(100)], header),
    ]
    with serve(["small/{10000000}.bin=1MB", "large/{100}.bin=500MB"]) as bucket:
        for work, keys, read in works:
            with run.mount("feedfs", bucket, []) as root, bucket.counting() as counted:
                epoch(root, keys, read, 1)
                time.sleep(SETTLE)
            run.record(f"{work}, MB fetched", "feedfs", counted["bytes"] / 1e6)


SCENARIOS = [first, compute, detection, shards, oversized, distributed, glance]
