"""Medians of runs in which the sides take turns, so that a noisy minute harms each alike."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from readers import drop_page_cache
from results import Run

ROUNDS = int(os.environ.get("FEEDFS_ROUNDS", 3))

Figures = Iterator[tuple[str, float]]


def compare(run: Run, sides: Sequence[str], measure: Callable[[str], Figures]) -> None:
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    for turn in range(ROUNDS):
        for side in sides[:: -1 if turn % 2 else 1]:
            drop_page_cache()
            for work, value in measure(side):
                figures[work, side].append(value)
    for (work, side), values in figures.items():
        run.record(work, side, median(values))


def take_turns(run: Run, work: str, sides: Sequence[str], measure: Callable[[str], float]) -> None:
    compare(run, sides, lambda side: iter([(work, measure(side))]))


def record_medians(run: Run, measure: Callable[[], Figures]) -> None:
    compare(run, ["feedfs"], lambda _: measure())
