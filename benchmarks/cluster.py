"""Four nodes, each in a network namespace of its own, with a three-server SeaweedFS as their shared cache.

Every server listens on loopback only, so socat carries a node's connections out of its namespace.
"""

import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tools
from bucket import BIN, Bucket, serve
from processes import free_port, is_missing, running
from readers import shuffled
from results import Run

KEYS = [f"train/{folder}/{file:03}.jpg" for folder in range(10) for file in range(400)]
SIZE = 110_000 * len(KEYS)
NODES = 4


def seaweedfs(stack: ExitStack, run: Run, bucket: Bucket) -> tuple[int, subprocess.Popen[bytes]]:
    """Returns its S3 port, and one of its volume servers."""
    environment, (master, grpc, s3) = tools.environment(bucket, run.scratch), (free_port() for _ in range(3))
    masters = f"127.0.0.1:{master}.{grpc}"

    def start(name: str, *flags: str) -> subprocess.Popen[bytes]:
        (folder := run.scratch / name).mkdir()
        command = ["weed", name.rstrip("012"), "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *flags]
        return stack.enter_context(running(*command, cwd=folder, env=environment))

    def ports() -> list[str]:
        return [f"-port={free_port()}", f"-port.grpc={free_port()}"]

    start("master", f"-port={master}", f"-port.grpc={grpc}", "-mdir=.", "-telemetry=false", "-peers=none")
    volumes = [start(f"volume{number}", *ports(), "-dir=.", "-max=20", f"-master={masters}") for number in range(3)]
    filer, filer_grpc = free_port(), free_port()
    start("filer", f"-port={filer}", f"-port.grpc={filer_grpc}", f"-master={masters}")
    face = ["-ip.bind=127.0.0.1", f"-port={s3}", f"-port.grpc={free_port()}", "-port.iceberg=0"]
    stack.enter_context(running("weed", "s3", f"-filer=127.0.0.1:{filer}.{filer_grpc}", *face, env=environment))
    make = ["s5cmd", "--retry-count=0", f"--endpoint-url=http://127.0.0.1:{s3}", "mb", "s3://tier"]
    for _ in range(60):
        time.sleep(0.5)
        if subprocess.run(make, env=environment, capture_output=True).returncode == 0:
            time.sleep(3)
            return s3, volumes[0]
    raise RuntimeError("SeaweedFS did not start")


@contextmanager
def node(run: Run, bucket: Bucket, ports: list[int], name: str, flags: list[str]) -> Iterator[Path]:
    at, cache = run.scratch / name, run.scratch / f"{name}.cache"
    at.mkdir()
    relays = "".join(f"socat TCP-LISTEN:{p},bind=127.0.0.1,fork,backlog=1024,nodelay UNIX:{p}.sock & " for p in ports)
    inside = ["unshare", "--net", "--pid", "--fork", "--kill-child", "sh", "-c"]
    mount = [BIN / "feedfs", "mount", "s3://sim", at, "--foreground", "--cache-dir", cache, *tools.FOREVER, *flags]
    script, environment = f'ip link set lo up; {relays} sleep 0.3; exec "$@"', tools.environment(bucket, run.scratch)
    with running(
        *inside, script, "sh", *mount, "--endpoint-url", bucket.endpoint, cwd=run.scratch, env=environment
    ) as daemon:
        try:
            while not at.is_mount():
                assert daemon.poll() is None
                time.sleep(0.05)
            yield at
        finally:
            subprocess.run(["fusermount3", "-uzq", at])
            daemon.wait(30)


def read(run: Run, roots: list[Path], seed: int, nodes: int = NODES) -> float:
    """The seconds of one epoch, in which each node reads its share with 8 threads. Every byte is checked."""

    def check(path: Path, key: str) -> None:
        assert (path / key).read_bytes() == (run.local / key).read_bytes()

    began, order = time.monotonic(), shuffled(KEYS, seed)
    with ExitStack() as stack:
        pools = [stack.enter_context(ThreadPoolExecutor(8)) for _ in roots]
        reads = [pools[n].submit(check, root, key) for n, root in enumerate(roots) for key in order[n::nodes]]
    for done in reads:
        done.result()
    return time.monotonic() - began


def shared_cache(run: Run) -> None:
    if is_missing("weed") or is_missing("socat"):
        return
    with serve(["train/{10}/{400}.jpg=110KB"], run.local, total_mbps=20) as bucket, ExitStack() as servers:
        tier, victim = seaweedfs(servers, run, bucket)
        ports = [int(bucket.endpoint.rsplit(":")[-1]), tier]
        for port in ports:
            relay = [f"UNIX-LISTEN:{port}.sock,fork,backlog=1024", f"TCP:127.0.0.1:{port},nodelay"]
            servers.enter_context(running("socat", *relay, cwd=run.scratch))
        shared = ["--shared-cache=s3://tier", f"--shared-cache-endpoint-url=http://127.0.0.1:{tier}"]
        for name, flags in (("without", []), ("with", shared)):
            with bucket.counting() as counted, ExitStack() as stack:
                roots = [stack.enter_context(node(run, bucket, ports, f"{name}{n}", flags)) for n in range(NODES)]
                for seed in (1, 2, 3):
                    run.record(f"4 nodes {name} the tier, epoch {seed}, seconds", "feedfs", read(run, roots, seed))
            run.record(f"4 nodes {name} the tier, bytes from the bucket ÷ dataset", "feedfs", counted["bytes"] / SIZE)
        with bucket.counting() as counted, node(run, bucket, ports, "late", shared) as root:
            run.record("A node that joins later reads it all, seconds", "feedfs", read(run, [root], 4, 1))
        run.record("A node that joins later, bytes from the bucket ÷ dataset", "feedfs", counted["bytes"] / SIZE)
        with node(run, bucket, ports, "last", shared) as root, ThreadPoolExecutor(1) as killer:
            killer.submit(time.sleep, 1).add_done_callback(lambda _: victim.kill())
            run.record("The same with a server killed after 1 s, seconds", "feedfs", read(run, [root], 5, 1))


SCENARIOS = [shared_cache]
