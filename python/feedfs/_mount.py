"""Runs `feedfs mount` and `feedfs unmount`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Error(OSError):
    """feedfs failed. The message gives the cause."""


def _run(*words: str) -> None:
    # An environment that has not been activated does not have its own programs on PATH.
    program = shutil.which("feedfs", path=sysconfig.get_path("scripts")) or "feedfs"
    done = subprocess.run([program, *words], stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode != 0:
        raise Error(done.stderr.strip())
    sys.stderr.write(done.stderr)


@contextmanager
def mount(source: str, folder: str | os.PathLike[str], **settings: object) -> Iterator[Path]:
    """Shows `source` as `folder`, which is made if it is missing. Leaving the block waits for uploads and unmounts.

    A setting is a flag of `feedfs mount` with `_` for `-`, such as `read_only=True`. A list repeats its flag.
    """
    path = Path(folder).absolute()
    if not os.path.lexists(path):
        os.makedirs(path, exist_ok=True)
    flags = [
        f"--{name.replace('_', '-')}={each}"
        for name, value in settings.items()
        for each in (value if isinstance(value, (list, tuple)) else [value])
        if each is not None
    ]
    _run("mount", *flags, "--", source, str(path))
    try:
        yield path
    finally:
        _run("unmount", "--lazy", "--", str(path))
