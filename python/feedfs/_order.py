"""Sends a reading order over a mount's control socket, as `feedfs warm --order` does."""

from __future__ import annotations

import json
import os
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Generic, TypeVar, Union

_Index = TypeVar("_Index")
_Path = Union[str, "os.PathLike[str]"]
_Sample = Union[_Path, Iterable[_Path]]
_CONTROL_LINK = b"/\xfffeedfs"


def announce(paths: Iterable[_Path]) -> None:
    """Says that these files will be read next, in this order. Paths that are not in a feedfs mount are ignored."""

    @cache
    def locate(folder: str) -> tuple[bytes, str] | None:
        """The socket of the mount that holds a real folder, and the folder's path in it."""
        try:
            return os.readlink(os.fsencode(folder) + _CONTROL_LINK), ""
        except OSError:
            parent, name = os.path.split(folder)
            above = locate(parent) if name else None
            return above and (above[0], f"{above[1]}{name}/")

    real = cache(os.path.realpath)
    orders: dict[bytes, list[str]] = {}
    for path in paths:
        folder, slash, name = os.fspath(path).rpartition("/")
        if found := locate(real(folder + slash)):
            orders.setdefault(found[0], []).append(found[1] + name)
    for address, order in orders.items():
        try:
            with socket.socket(socket.AF_UNIX) as daemon:
                daemon.connect(b"\0" + address)
                daemon.sendall(json.dumps({"Order": {"paths": order}}).encode() + b"\n")
                # The mount answers once it knows the order, so that it takes no early read for a guess.
                daemon.recv(1)
        except OSError as error:
            warnings.warn(f"feedfs: cannot send the order, so the mount will guess it: {error}", stacklevel=2)


class Sampler(Generic[_Index]):
    """Wraps a sampler or a batch sampler, and announces each epoch's order as the epoch begins.

    `paths` gives the file, or the files, of the sample with an index. It is a sequence or a function.
    """

    def __init__(self, sampler: Iterable[_Index], paths: Sequence[_Sample] | Callable[[Any], _Sample]) -> None:
        self.sampler = sampler
        self._paths: Callable[[Any], _Sample] = paths if callable(paths) else paths.__getitem__

    def _files(self, order: Iterable[object]) -> Iterator[_Path]:
        for index in order:
            sample = self._files(index) if isinstance(index, list) else self._paths(index)
            yield from [sample] if isinstance(sample, (str, os.PathLike)) else sample

    def __iter__(self) -> Iterator[_Index]:
        # As a generator, this waits for the first sample. A DataLoader makes iterators that it never uses.
        order = list(self.sampler)
        announce(self._files(order))
        yield from order

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """Passes on `set_epoch` and whatever else the sampler has."""
        return getattr(object.__getattribute__(self, "sampler"), name)
