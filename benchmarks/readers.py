"""Readers that behave like a data loader's workers: separate Python processes that open, read and close."""

import mmap
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier, Semaphore
from pathlib import Path

Read = Callable[[str], int]
MIB = 1 << 20
# A third of the bucket's latency. A busy CPU can add to the count, but a request cannot escape it.
WAIT = 0.010
FORK = multiprocessing.get_context("fork")


def whole(path: str) -> int:
    with open(path, "rb") as file:
        return len(file.read())


def unbuffered(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        return len(file.read())


def streamed(path: str) -> int:
    buffer = bytearray(MIB)
    with open(path, "rb", buffering=0) as file:
        return sum(iter(lambda: file.readinto(buffer), 0))


def header(path: str) -> int:
    with open(path, "rb") as file:
        return len(file.read(512))


def with_label(path: str) -> int:
    return whole(path) + whole(path.replace("/images/", "/labels/").removesuffix(".jpg") + ".json")


def tensors(path: str) -> int:
    """Copies a mapped file in pieces of 8 MiB, out of order, as loading a model does."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        starts = random.Random(1).sample(range(0, len(mapped), 8 * MIB), k=-(-len(mapped) // (8 * MIB)))
        buffer, view = bytearray(8 * MIB), memoryview(mapped)
        for start in starts:
            buffer[: min(8 * MIB, len(view) - start)] = view[start : start + 8 * MIB]
        view.release()
        return len(mapped)


def ranges(count: int, length: int) -> Read:
    def read(path: str) -> int:
        with open(path, "rb", buffering=0) as file:
            offsets = random.Random(2).sample(range(os.fstat(file.fileno()).st_size - length), k=count)
            return sum(len(os.pread(file.fileno(), length, offset)) for offset in offsets)

    return read


@dataclass
class Epoch:
    files: int = 0
    size: int = 0
    waits: int = 0
    seconds: float = 0.0

    @property
    def files_per_second(self) -> float:
        return self.files / self.seconds

    @property
    def mb_per_second(self) -> float:
        return self.size / 1e6 / self.seconds


def shuffled(keys: Sequence[str], seed: int) -> list[str]:
    return random.Random(seed).sample(keys, k=len(keys))


def _work(paths: list[str], read: Read, start: Barrier, limit: float, results: Connection) -> None:
    start.wait()
    done, began = Epoch(), time.monotonic()
    now = began
    for path in paths:
        done.size += read(path)
        before, now = now, time.monotonic()
        done.files += 1
        done.waits += now - before > WAIT
        if now - began > limit:
            break
    results.send((done, began, now))


def epoch(root: Path, keys: Sequence[str], read: Read = whole, workers: int = 8, limit: float = 1e9) -> Epoch:
    """Reads the keys in the order given. A slow tool stops after `limit` seconds, and is judged by its rate."""
    start, pipes, processes = FORK.Barrier(workers), [], []
    for worker in range(workers):
        receiver, sender = FORK.Pipe(duplex=False)
        paths = [f"{root}/{key}" for key in keys[worker::workers]]
        processes.append(FORK.Process(target=_work, args=(paths, read, start, limit, sender)))
        processes[-1].start()
        sender.close()
        pipes.append(receiver)
    parts, begins, ends = zip(*(pipe.recv() for pipe in pipes), strict=True)
    for process in processes:
        process.join()
    totals = (sum(getattr(part, name) for part in parts) for name in ("files", "size", "waits"))
    return Epoch(next(totals), next(totals), next(totals), max(ends) - min(begins))


def _load(batches: list[list[str]], room: Semaphore, ready: Connection) -> None:
    for batch in batches:
        room.acquire()
        ready.send(sum(map(whole, batch)))


def paced(root: Path, keys: Sequence[str], samples_per_second: float, workers: int = 8, batch: int = 32) -> Epoch:
    """One accelerator takes batches in turn from workers that stay at most two batches ahead, as in PyTorch."""
    batches = [[f"{root}/{key}" for key in keys[at : at + batch]] for at in range(0, len(keys), batch)]
    began, lanes = time.monotonic(), []
    for worker in range(workers):
        room, (receiver, sender) = FORK.Semaphore(2), FORK.Pipe(duplex=False)
        FORK.Process(target=_load, args=(batches[worker::workers], room, sender)).start()
        sender.close()
        lanes.append((room, receiver))
    size = 0
    for step, paths in enumerate(batches):
        room, receiver = lanes[step % workers]
        size += receiver.recv()
        room.release()
        time.sleep(len(paths) / samples_per_second)
    return Epoch(len(keys), size, 0, time.monotonic() - began)


def walk(root: Path, limit: float = 1e9) -> Epoch:
    done, began = Epoch(), time.monotonic()
    for folder, _, names in os.walk(root):
        for name in names:
            done.size += os.stat(f"{folder}/{name}").st_size
            done.files += 1
        if time.monotonic() - began > limit:
            break
    done.seconds = time.monotonic() - began
    return done


def keys_below(root: Path, folder: str = "") -> list[str]:
    """Lists without a `stat`, as PyTorch's ImageFolder does."""
    cut = len(str(root)) + 1
    return sorted(f"{parent}/{name}"[cut:] for parent, _, names in os.walk(root / folder) for name in names)


def drop_page_cache() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("1")
