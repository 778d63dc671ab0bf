"""Runs `feedfs mount` and `feedfs unmount`, for any number of ranks that all want the same mount.

Each user of a mount holds a shared `flock` on its root, which is how the last one to leave knows that it is. Mounting,
joining and leaving take turns under another lock, on the folder above.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PosixPath

_CONTROL_LINK = b"/\xfffeedfs"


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
def _turn(root: Path) -> Iterator[None]:
    above = os.open(root.parent, os.O_RDONLY)
    try:
        fcntl.flock(above, fcntl.LOCK_EX)
        yield
    finally:
        # A process that another thread has forked meanwhile would otherwise keep it.
        fcntl.flock(above, fcntl.LOCK_UN)
        os.close(above)


def _mounted_source(root: Path) -> str | None:
    """What a live feedfs mount shows on the folder."""
    source = None
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        fields = [re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field) for field in line.split(b" ")]
        if fields[1] == os.fsencode(root):
            source = os.fsdecode(fields[0]) if fields[2] == b"fuse.feedfs" else None
    try:
        os.statvfs(root)
    except OSError:
        return None
    return source


def _socket_name(root: Path) -> bytes:
    """It is different for every mount."""
    return os.readlink(os.fsencode(root) + _CONTROL_LINK)


def _flag_of_temporary(root: Path) -> Path:
    """A file that exists while the mount is one that a `with` block has made."""
    return Path("/dev/shm", os.fsdecode(_socket_name(root)))


def _wait_for_uploads(root: Path) -> None:
    with socket.socket(socket.AF_UNIX) as daemon:
        try:
            daemon.connect(b"\0" + _socket_name(root))
            daemon.sendall(b'"Drain"\n')
            reply = daemon.makefile("rb").readline()
        except OSError:
            # It is somebody else's mount, or has ended.
            return
    if failures := reply and json.loads(reply)["Done"]["failures"]:
        raise Error("; ".join(f"{key!r} is not in the bucket: {reason}" for key, reason in failures))


class Mount(PosixPath):
    """The root of a mount. As a `with` block, it ends the mount if it made that and nobody else is using it."""

    _use: int
    _is_new: bool

    def __enter__(self) -> Path:  # type: ignore[override]
        root = Path(self)
        if self._is_new:
            _flag_of_temporary(root).touch(0o600)
        return root

    def __exit__(self, *_: object) -> None:
        root = Path(self)
        with _turn(root):
            is_last = False
            with suppress(BlockingIOError):
                fcntl.flock(self._use, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_last = True
            fcntl.flock(self._use, fcntl.LOCK_UN)
            os.close(self._use)
            # The last user of a mount that has died clears it away, and is told if that has lost anything.
            is_dead = _mounted_source(root) is None
            if not is_last or not (is_dead or _flag_of_temporary(root).exists()):
                return _wait_for_uploads(root)
            if not is_dead:
                _flag_of_temporary(root).unlink()
            _run("unmount", "--lazy", "--", str(root))


def mount(source: str, folder: str | os.PathLike[str], **settings: object) -> Mount:
    """Shows `source` as `folder`, which is made if it is missing, or joins the mount of it that is there already.

    A setting is a flag of `feedfs mount` with `_` for `-`, such as `read_only=True`. A list repeats its flag.
    """
    root = Path(os.path.realpath(folder))
    if not os.path.lexists(root):
        with suppress(FileExistsError):
            os.makedirs(root)
    flags = [
        f"--{name.replace('_', '-')}={each}"
        for name, value in settings.items()
        for each in (value if isinstance(value, (list, tuple)) else [value])
        if each is not None
    ]
    wanted = f"{source.rstrip('/')}/{str(settings.get('only_dir') or '').strip('/')}".rstrip("/")
    only_reads = settings.get("read_only") or source.startswith("hf://")
    with _turn(root):
        is_new = (_mounted_source(root) or "").rstrip("/") != wanted
        if is_new:
            _run("mount", *flags, "--", source, str(root))
        elif os.statvfs(root).f_flag & os.ST_RDONLY and not only_reads:
            raise Error(f"{root} is mounted already, but read-only")
        mounted = Mount(root)
        mounted._is_new = is_new
        mounted._use = os.open(root, os.O_RDONLY)
        fcntl.flock(mounted._use, fcntl.LOCK_SH)
    return mounted
