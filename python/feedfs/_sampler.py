"""A sampler that announces its order, and otherwise passes for the one that it wraps."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar, Union

from feedfs._order import Step, announce

_Index = TypeVar("_Index")
_Sample = Union[Step, Iterable[Step]]
_Paths = Union[Sequence[_Sample], Callable[[Any], _Sample]]


def _steps(sample: Any) -> Iterable[Step]:
    is_range = isinstance(sample, (tuple, list)) and len(sample) == 3 and hasattr(sample[1], "__index__")
    steps: Iterable[Step] = [sample] if is_range or isinstance(sample, (str, os.PathLike)) else sample
    return steps


class Sampler(Generic[_Index]):
    """Wraps a sampler or a batch sampler, and announces each epoch's order as the epoch begins.

    `paths` gives an index's file, or `(path, offset, length)`, or several of those. It is a sequence or a function.
    """

    __wrapped__: Iterable[_Index]
    _feedfs_paths: _Paths

    def __init__(self, sampler: Iterable[_Index], paths: _Paths) -> None:
        vars(self).update(__wrapped__=sampler, _feedfs_paths=paths)
        if type(self) is Sampler:
            # `__class__` is a property here, so the real class has to be set past it.
            vars(object)["__class__"].__set__(self, _remakeable(type(sampler), paths))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` goes by this too. Lightning shards every sampler that it does not take for a distributed one."""
        return self.__wrapped__.__class__

    def _feedfs_files(self, order: Iterable[Any]) -> Iterator[Step]:
        paths = self._feedfs_paths
        path_of = paths if callable(paths) else paths.__getitem__
        # A tuple may be one index to a function, but not to a sequence.
        is_keyed = callable(paths) or isinstance(paths, Mapping)
        for index in order:
            is_batch = isinstance(index, list) or getattr(index, "ndim", 0) > 0
            is_batch |= isinstance(index, tuple) and not is_keyed
            sample = self._feedfs_files(index) if is_batch else path_of(index)
            yield from _steps(sample)

    def __iter__(self) -> Iterator[_Index]:
        # As a generator, this waits for the first sample. A DataLoader makes iterators that it never uses.
        order = list(self.__wrapped__)
        announce(self._feedfs_files(order))
        yield from order

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: object) -> None:
        # `Sampler[int](…)` leaves this behind.
        if name != "__orig_class__":
            setattr(self.__wrapped__, name, value)

    def __copy__(self) -> Sampler[_Index]:
        return Sampler(copy.copy(self.__wrapped__), self._feedfs_paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, (self.__wrapped__, self._feedfs_paths)


def _remakeable(wrapped: Callable[..., Iterable[Any]], paths: _Paths) -> type:
    """Lightning shards a batch sampler by calling its type again, with that one's own arguments."""

    class Wrapper(Sampler[Any]):
        def __init__(self, *arguments: Any, **named: Any) -> None:
            Sampler.__init__(self, wrapped(*arguments, **named), paths)

    return Wrapper
