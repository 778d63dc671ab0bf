"""One run's figures, and the table that they make."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import tools
from bucket import Bucket

LOCAL = "local disk"


@dataclass
class Run:
    scratch: Path
    peers: list[str]
    rows: dict[str, dict[str, float]] = field(default_factory=dict)
    peak_memory: int = 0

    @property
    def local(self) -> Path:
        return self.scratch / "local"

    @property
    def mounts(self) -> list[str]:
        return ["feedfs", *(peer for peer in tools.MOUNTS if peer in self.peers)]

    @contextmanager
    def mount(
        self,
        tool: str,
        bucket: Bucket,
        flags: Sequence[str] = tools.FOREVER,
        cache_mib: int | None = None,
        keep_cache: bool = False,
        writable: bool = False,
    ) -> Iterator[Path]:
        if tool == LOCAL:
            yield self.local
            return
        with tools.mount(tool, bucket, self.scratch, flags, cache_mib, keep_cache, writable) as mount:
            yield mount.path
            if tool == "feedfs":
                self.peak_memory = max(self.peak_memory, mount.memory())

    def record(self, work: str, tool: str, value: float) -> None:
        self.rows.setdefault(work, {})[tool] = value
        print(f"{work}: {tool}: {number(value)}", file=sys.stderr, flush=True)

    def clear(self) -> None:
        for leftover in self.scratch.iterdir():
            if leftover.is_dir():
                shutil.rmtree(leftover)

    def table(self) -> str:
        others = [side for row in self.rows.values() for side in row]
        columns = [tool for tool in dict.fromkeys([LOCAL, "feedfs", *self.peers, *others]) if self._has(tool)]
        lines = [["Work", *columns, "÷ best peer", "÷ local"], ["---", *["--:"] * (len(columns) + 2)]]
        for work, row in self.rows.items():
            # Only rates are compared. For the other figures, less is better.
            ours = row.get("feedfs", 0.0) if work.endswith("/s)") else 0.0
            best = max((value for tool, value in row.items() if tool not in (LOCAL, "feedfs")), default=0.0)
            ratios = [f"{ours / other:.2f}" if ours and other else "" for other in (best, row.get(LOCAL))]
            lines.append([work, *(number(row[tool]) if tool in row else "" for tool in columns), *ratios])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def _has(self, tool: str) -> bool:
        return any(tool in row for row in self.rows.values())


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
