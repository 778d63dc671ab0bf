"""Faults and scale. Each scenario fails on an error or a wrong byte. Only the first is among the defaults."""

import errno
import os
import random
import resource
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tools
from bucket import serve
from readers import Read, epoch, keys_below, shuffled, streamed
from reading import memory_limit
from results import Run

FAULTS = {"throttle": 0.05, "cut": 0.05, "stall": 0.005}
MEMORY_CAP = 1 << 30


def checked(run: Run, root: Path) -> Read:
    def read(path: str) -> int:
        found = Path(path).read_bytes()
        assert found == (run.local / Path(path).relative_to(root)).read_bytes(), path
        return len(found)

    return read


def faults(run: Run) -> None:
    with serve(["train/{50}/{200}.jpg=110KB", "train/large/{4}.jpg=60MB"], run.local) as bucket:
        seconds, keys = [], shuffled(keys_below(run.local), 1)
        for link in (bucket.link, bucket.link | {"faults": FAULTS}):
            with run.mount("feedfs", bucket, []) as root:
                bucket.set_link(link)
                seconds.append(epoch(root, keys, checked(run, root)).seconds)
    run.record(
        "First epoch with 5% throttled, 5% cut, 0.5% stalled, time ÷ a clean one's", "feedfs", seconds[1] / seconds[0]
    )


def outage(run: Run) -> None:
    """The bucket falls silent for two minutes, and then for good. With a TTL, cached files would pause once it ends."""
    with serve(["{3}=1MB"], run.local) as bucket, run.mount("feedfs", bucket) as root, ThreadPoolExecutor() as pool:
        read, silent = checked(run, root), {"latency_ms": 1e9}
        read(f"{root}/0")
        bucket.set_link(silent)
        paused, began = pool.submit(read, f"{root}/1"), time.monotonic()
        slowest = 0.0
        while (now := time.monotonic()) - began < 120:
            read(f"{root}/0")
            slowest = max(slowest, time.monotonic() - now)
            time.sleep(1)
        bucket.set_link(bucket.link)
        paused.result()
        run.record("Two-minute outage: a cold read ends after, seconds", "feedfs", time.monotonic() - began)
        run.record("Two-minute outage: the slowest read of a cached file, seconds", "feedfs", slowest)
        bucket.set_link(silent)
        began, failure = time.monotonic(), pool.submit(read, f"{root}/2").exception()
        assert isinstance(failure, OSError) and failure.errno == errno.EIO
        run.record("Endless outage: EIO after, seconds", "feedfs", time.monotonic() - began)


def kills(run: Run) -> None:
    """No file whose close returned is lost, no torn one is published, and the cache never lies."""
    chance, closed = random.Random(1), list[int]()

    def content(number: int) -> bytes:
        return random.Random(number).randbytes(9_000_000 if number % 40 == 0 else 20_000)

    def work(root: Path, first: int) -> None:
        for number in range(first, first + 1000):
            checked(run, root)(f"{root}/{keys[number % len(keys)]}")
            (root / f"{number}.pt").write_bytes(content(number))
            closed.append(number)

    with serve(["data/{200}=1KB..6MB"], run.local, latency_ms=3) as bucket, ThreadPoolExecutor() as pool:
        keys = shuffled(keys_below(run.local), 1)
        for turn in range(200):
            with tools.mount("feedfs", bucket, run.scratch, [], cache_mib=200, keep_cache=True) as mount:
                workers = [pool.submit(work, mount.path, 10_000 * turn + 1013 * worker) for worker in range(3)]
                time.sleep(chance.uniform(0, 0.25))
                os.kill(mount.pid, signal.SIGKILL)
                assert all(isinstance(worker.exception(), OSError) for worker in workers)
        with run.mount("feedfs", bucket, []) as root:
            stored = {int(path.stem) for path in root.glob("*.pt")}
            assert stored >= set(closed) and all((root / f"{n}.pt").read_bytes() == content(n) for n in stored)
    run.record("Files closed between 200 kills, all of them stored whole", "feedfs", len(closed))


def crowds(run: Run) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with serve(["small/{10000}=110KB", "large/{500}=500MB"]) as bucket, memory_limit(2 * MEMORY_CAP):
        keys = [f"small/{file:04}" for file in range(10_000)]
        with tools.mount("feedfs", bucket, run.scratch, []) as mount:
            run.record(
                "256 readers, cold (files/s)",
                "feedfs",
                epoch(mount.path, shuffled(keys, 1), workers=256).files_per_second,
            )
            run.record("256 readers, peak daemon MB", "feedfs", mount.memory() / 1e6)
        for work, paths in (
            ("10,000 open files", keys),
            ("500 open files of 500 MB", [f"large/{n:03}" for n in range(500)]),
        ):
            with tools.mount("feedfs", bucket, run.scratch, []) as mount, ThreadPoolExecutor(64) as pool:
                files = list(pool.map(lambda path: os.open(mount.path / path, os.O_RDONLY), paths))
                assert all(pool.map(lambda file: len(os.read(file, 100_000)) == 100_000, files))
                run.record(f"{work}, a little read from each, peak daemon MB", "feedfs", mount.memory() / 1e6)
                list(map(os.close, files))


def huge_object(run: Run) -> None:
    with serve(["one=100GB"]) as bucket, memory_limit(MEMORY_CAP):
        with tools.mount("feedfs", bucket, run.scratch, [], cache_mib=2048) as mount:
            done = epoch(mount.path, ["one"], streamed, 1)
            assert done.size == 100 * 10**9
            run.record("A 100 GB object through a 2 GiB cache (MB/s)", "feedfs", done.mb_per_second)
            run.record("A 100 GB object, peak daemon MB", "feedfs", mount.memory() / 1e6)


def many_keys(run: Run) -> None:
    """`find`, twice, over more names than the index may hold."""
    with serve(["train/n{10000}/image_000{1000}.JPEG=100"], latency_ms=0) as bucket, memory_limit(MEMORY_CAP):
        with tools.mount("feedfs", bucket, run.scratch, []) as mount:
            for turn in ("first", "second"):
                began = time.monotonic()
                assert len(subprocess.check_output(["find", mount.path, "-type", "f", "-printf", "."])) == 10**7
                run.record(
                    f"10 million keys in 1 GiB, {turn} find (files/s)", "feedfs", 1e7 / (time.monotonic() - began)
                )
                run.record(f"10 million keys in 1 GiB, {turn} find, peak daemon MB", "feedfs", mount.memory() / 1e6)


def soak(run: Run) -> None:
    """Epochs over twice the cache, checkpoints, logs and listings at once, on a faulty link, for 30 minutes."""
    minutes, stop = float(os.environ.get("SOAK_MINUTES", 30)), threading.Event()

    def train(root: Path, seed: int) -> None:
        for key in (key for turn in range(10**6) for key in shuffled(keys, turn)[seed::4]):
            if stop.wait(0.02):
                return
            checked(run, root)(f"{root}/{key}")

    def save(root: Path, _: int) -> None:
        with (root / "log").open("ab", buffering=0) as log:
            while not stop.wait(2):
                (root / "new").write_bytes(state := os.urandom(random.choice([1000, 20_000_000])))
                (root / "new").rename(root / "checkpoint")
                log.write(b"saved\n")
                assert (root / "checkpoint").read_bytes() == state and len(keys_below(root, "train")) == len(keys)

    link: dict[str, Any] = {"faults": FAULTS}
    with (
        serve(["train/{20}/{200}.jpg=110KB", "train/{4}.jpg=30MB"], run.local, **link) as bucket,
        memory_limit(MEMORY_CAP),
    ):
        keys = keys_below(run.local)
        with tools.mount("feedfs", bucket, run.scratch, [], cache_mib=270) as mount, ThreadPoolExecutor(5) as pool:
            jobs = [pool.submit(job, mount.path, seed) for seed, job in enumerate([train] * 4 + [save])]
            for third in (1, 2, 3):
                time.sleep(20 * minutes)
                run.record(
                    f"Soak, peak daemon MB after {third * minutes / 3:g} minutes", "feedfs", mount.memory() / 1e6
                )
            stop.set()
            for job in jobs:
                job.result()


SCENARIOS = [faults]
LONG = [outage, kills, crowds, huge_object, many_keys, soak]
