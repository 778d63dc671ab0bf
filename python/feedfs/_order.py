"""Sends a reading order to the mounts that hold its files, as `feedfs warm --order` does."""

from __future__ import annotations

import fcntl
import operator
import os
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Union

Path = Union[str, "os.PathLike[str]"]
# A whole file, or a file, an offset and a length in bytes.
Step = Union[Path, tuple[Path, int, int]]

# Commands for `ioctl` on an open folder. docs/python.md has the format.
_PART, _END, _END_OF_RANGES, _HEARD = 0xFED0, 0xFED1, 0xFED2, 0xFEED
_CARRIES_BYTES = 1 << 30
_LONGEST_PART = 16_000


def _send(folder: str, order: bytes, end: int = _END) -> bool:
    """Returns whether it was feedfs that heard it. That answers once it knows the order, so it guesses at no read."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for start in range(0, len(order), _LONGEST_PART):
            part = bytearray(order[start : start + _LONGEST_PART])
            fcntl.ioctl(descriptor, _CARRIES_BYTES | len(part) << 16 | _PART, part)
        return fcntl.ioctl(descriptor, end) == _HEARD
    finally:
        os.close(descriptor)


def _fields(step: Step) -> tuple[str, str]:
    """A step's path, and what follows that in an order."""
    if isinstance(step, (str, os.PathLike)):
        return os.fspath(step), ""
    path, offset, length = step
    if operator.index(offset) < 0 or operator.index(length) < 0:
        raise ValueError(f"an offset or a length cannot be negative: {step}")
    return os.fspath(path), f"\0{int(offset)}\0{int(length)}"


def announce(paths: Iterable[Step]) -> None:
    """Says that these files will be read next, in this order. Paths that are not in a feedfs mount are ignored.

    `(path, offset, length)` names a range of a file, in bytes.
    """

    @cache
    def locate(folder: str) -> tuple[str, str] | None:
        """The top of the feedfs mount that holds a real folder, as far as it is seen here, and the path below that."""
        parent, name = os.path.split(folder)
        above = locate(parent) if name else None
        if above:
            return above[0], f"{above[1]}{name}/"
        try:
            return (folder, "") if _send(folder, b"") else None
        except OSError:
            return None

    real = cache(os.path.realpath)
    orders: dict[tuple[str, int], list[str]] = {}
    for path, numbers in map(_fields, paths):
        folder, slash, name = path.rpartition("/")
        if found := locate(real(folder + slash)):
            orders.setdefault((found[0], _END_OF_RANGES if numbers else _END), []).append(found[1] + name + numbers)
    for (top, end), order in orders.items():
        try:
            _send(top, os.fsencode("\0".join(order)), end)
        except OSError as error:
            warnings.warn(f"feedfs: cannot send the order, so the mount will guess it: {error}", stacklevel=2)
