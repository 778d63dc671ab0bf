"""The simulated bucket, as a child process."""

import http.client
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BIN = Path(os.environ.get("FEEDFS_BIN", Path(__file__).parent.parent / "target" / "release"))
CLOUD = {"latency_ms": 30.0, "connection_mbps": 90.0}
KEY, SECRET = "made-up-key", "made-up-secret"


@dataclass
class Bucket:
    endpoint: str
    link: dict[str, Any]

    def _call(self, method: str, path: str, body: str | None = None) -> bytes:
        connection = http.client.HTTPConnection(self.endpoint.removeprefix("http://"))
        connection.request(method, path, body)
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(reply.read().decode())
        return reply.read()

    def set_link(self, link: dict[str, Any]) -> None:
        self._call("PUT", "/_sim/link", json.dumps(link))

    def counters(self) -> dict[str, int]:
        return dict(json.loads(self._call("GET", "/_sim/counters")))

    def size(self, key: str) -> int:
        return int(json.loads(self._call("GET", f"/storage/v1/b/sim/o/{key}"))["size"])

    @contextmanager
    def counting(self) -> Iterator[dict[str, int]]:
        """Yields a dictionary that holds, afterwards, the requests and bytes of the block."""
        before = self.counters()
        during: dict[str, int] = {}
        yield during
        during.update({name: count - before[name] for name, count in self.counters().items()})

    @contextmanager
    def instant(self) -> Iterator[None]:
        """Takes the delays away, for filling a cache before the part that is timed."""
        self.set_link({})
        yield
        self.set_link(self.link)


@contextmanager
def serve(datasets: list[str], copy_to: Path | None = None, **link: Any) -> Iterator[Bucket]:
    command = [
        str(BIN / "feedfs-sim"),
        *datasets,
        f"--key={KEY}:{SECRET}",
        *(["--copy-to", str(copy_to)] if copy_to else []),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        bucket = Bucket(process.stdout.readline().strip(), CLOUD | link)
        bucket.set_link(bucket.link)
        os.sync()
        yield bucket
