"""Starting other programs."""

import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def is_missing(program: str) -> bool:
    if not shutil.which(program):
        print(f"{program}: NOT FOUND, so its scenario is left out", file=sys.stderr)
    return not shutil.which(program)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def running(*command: object, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, **options) as process:
        try:
            yield process
        finally:
            process.kill()
