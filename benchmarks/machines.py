"""One machine of a job on many, with no flags but the cache's size. Each figure is the median of three runs."""

import os
import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tools
from bucket import Bucket, serve
from readers import drop_page_cache, epoch, keys_below, paced, shuffled, streamed
from results import Run
from turns import Figures, record_medians

# The bucket counts bytes as it sends them, so what is still on its way needs a moment.
SETTLE = 1.0
UNPACED = 1e9


def sampled(keys: list[str], seed: int, rank: int, world: int) -> list[str]:
    """What a `DistributedSampler` gives one rank. Python has PyTorch's generator, but seeds it otherwise."""
    state = [seed]
    for at in range(1, 624):
        state.append((1812433253 * (state[-1] ^ state[-1] >> 30) + at) % 2**32)
    generator = random.Random()
    generator.setstate((3, (*state, 624), None))
    order = list(keys)
    for at in range(len(order) - 1):
        other = at + generator.getrandbits(32) % (len(order) - at)
        order[at], order[other] = order[other], order[at]
    return order[rank::world]


def one_of_16(run: Run) -> None:
    def flat_out() -> Figures:
        with run.mount("feedfs", bucket, [], cache_mib=160_000 * 50_000 // 8 >> 20) as root:
            keys = keys_below(root)
            orders = [sampled(keys, seed, 5, 16) for seed in range(3)]
            with bucket.counting() as counted:
                epochs = [paced(root, order, UNPACED) for order in orders]
                time.sleep(SETTLE)
        work = "One node of 16, 50 KB files, dataset 8x the cache"
        yield f"{work}, first epoch (files/s)", epochs[0].files_per_second
        yield f"{work}, three epochs (files/s)", sum(one.files for one in epochs) / sum(one.seconds for one in epochs)
        yield f"{work}, bytes fetched ÷ read", counted["bytes"] / sum(one.size for one in epochs)

    def with_compute() -> Figures:
        with run.mount("feedfs", bucket, [], cache_mib=48_000 * 50_000 // 8 >> 20) as root:
            keys = keys_below(root)
            orders = [sampled(keys, seed, 5, 16) for seed in range(2)]
            seconds = []
            for place in (root, run.local):
                drop_page_cache()
                seconds.append(sum(paced(place, order, 600).seconds for order in orders))
        yield "The same at 600 samples/s, time ÷ local disk's", seconds[0] / seconds[1]

    with serve(["train/class{160}/img{1000}.jpg=50KB"]) as bucket:
        record_medians(run, flat_out)
    with serve(["train/class{48}/img{1000}.jpg=50KB"], run.local) as bucket:
        record_medians(run, with_compute)


def full_link(run: Run) -> None:
    def compare(title: str, nodes: int) -> Figures:
        seconds = []
        for flags in (["--prefetch=off"], []):
            with run.mount("feedfs", bucket, flags) as root:
                order = shuffled(keys_below(root), 1)[::nodes]
                with bucket.counting() as counted:
                    done = epoch(root, order, streamed)
                    time.sleep(SETTLE)
            seconds.append(done.seconds)
        work = f"A full link, order unknown, 1/{nodes} of {title}"
        yield f"{work}, time ÷ that of --prefetch off", seconds[1] / seconds[0]
        yield f"{work}, bytes fetched ÷ read", counted["bytes"] / done.size

    for title, dataset, nodes, mbps in [
        ("20,000 x 110 KB", "train/{20}/{1000}.jpg=110KB", 16, 20),
        ("2,400 x 110 KB", "train/{2400}.jpg=110KB", 2, 20),
        ("240 x 12 MB", "train/{240}.npz=12MB", 4, 120),
    ]:
        with serve([dataset], total_mbps=mbps) as bucket:
            record_medians(run, partial(compare, title, nodes))


def own_part(run: Run) -> None:
    def shards(name: str) -> Figures:
        with run.mount("feedfs", bucket, []) as root, bucket.counting() as counted:
            done = epoch(root, [name.format(rank) for rank in range(40, 48)], streamed)
            time.sleep(3 * SETTLE)
        yield f"8 of 96 shards like {name.format(40)}, bytes fetched ÷ read", counted["bytes"] / done.size

    def small_folders() -> Figures:
        with run.mount("feedfs", bucket, []) as root, bucket.counting() as counted:
            for folder in os.listdir(root):
                if folder != "huge":
                    assert len(os.listdir(root / folder)) == 5
            time.sleep(3 * SETTLE)
        yield "Listing 15 small folders beside a huge one, list requests", counted["lists"]

    with serve(["a/__{96}_0.distcp=100MB", "b/{96}.bin=100MB"]) as bucket:
        for name in ("a/__{}_0.distcp", "b/{}.bin"):
            record_medians(run, partial(shards, name))
    with serve(["huge/{2000000}=1", "run{15}/{5}=1"]) as bucket:
        record_medians(run, small_folders)


def unguessable(run: Run) -> None:
    """The whole thread that fetches ahead is counted, which also sets up the dataset and takes in each read."""

    def seconds_of_cpu() -> Figures:
        with tools.mount("feedfs", bucket, run.scratch, []) as mount:
            epoch(mount.path, shuffled(keys_below(mount.path), 1)[:3000])
            tasks = Path(f"/proc/{mount.pid}/task").iterdir()
            thread = next(task for task in tasks if (task / "comm").read_text() == "prefetch\n")
            nanoseconds = int((thread / "schedstat").read_text().split()[0])
        yield "3,000 reads of 200,000 files in an unknown order, seconds of the planner's CPU", nanoseconds / 1e9

    with serve(["train/{200}/{1000}.jpg=10KB"], total_mbps=2.5) as bucket:
        record_medians(run, seconds_of_cpu)


def second_node(run: Run) -> None:
    """The shared cache takes 100 MB/s, which is much less than the first node reads."""

    def read_all(tier: Bucket, seed: int, name: str) -> Iterator[float]:
        (scratch := run.scratch / name).mkdir(exist_ok=True)
        flags = ["--shared-cache=s3://sim", f"--shared-cache-endpoint-url={tier.endpoint}"]
        with tools.mount("feedfs", bucket, scratch, flags) as mount:
            with bucket.counting() as counted:
                done = epoch(mount.path, shuffled(keys_below(mount.path), seed), streamed)
            yield counted["bytes"] / done.size

    def two_nodes() -> Figures:
        with serve([], latency_ms=2, connection_mbps=0, total_mbps=100) as tier:
            for _ in read_all(tier, 1, "first"):
                written = -1
                while written < (written := tier.counters()["bytes_written"]):
                    time.sleep(SETTLE)
                tier.set_link({"latency_ms": 2})
                for share in read_all(tier, 2, "second"):
                    yield "A second node's share from the bucket, with a shared cache", share

    with serve(["train/{4000}.jpg=110KB", "train/{20}.tar=20MB"]) as bucket:
        record_medians(run, two_nodes)


SCENARIOS = [one_of_16, full_link, own_part, unguessable, second_node]
