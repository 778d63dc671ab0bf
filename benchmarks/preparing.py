"""Making many small files through a mount, until the bucket holds them."""

import shutil
import subprocess
import time
from functools import partial

from bucket import serve
from results import Run
from turns import take_turns
from writing import store

FOLDERS = 5
FILES = 100


def unpack(run: Run) -> None:
    def run_in_mount(command: str, tool: str) -> float:
        with serve([]) as bucket, run.mount(tool, bucket, [], writable=True) as root:
            began = time.monotonic()
            subprocess.run(command.split(), cwd=root, check=True)
            seconds = time.monotonic() - began
            assert bucket.counters()["bytes_written"] >= FOLDERS * FILES * 20_000
        return FOLDERS * FILES / seconds

    def write(tool: str) -> float:
        with serve([], discard_writes=True) as bucket, run.mount(tool, bucket, [], writable=True) as root:
            return 2000 / store(bucket, tool, root, [f"{n}.jpg" for n in range(2000)], 20_000, False)

    with serve([f"tree/{{{FOLDERS}}}/{{{FILES}}}.jpg=20KB"], run.local):
        archives = [shutil.make_archive(str(run.local / "tree"), kind, run.local, "tree") for kind in ("tar", "zip")]
    for command in (f"tar -xf {archives[0]}", f"unzip -q {archives[1]}", f"cp -r {run.local}/tree ."):
        take_turns(run, f"{command.split()[0]} of 20 KB files (files/s)", ["feedfs"], partial(run_in_mount, command))
    take_turns(run, "8 writers of 20 KB files in one folder (files/s)", ["feedfs"], write)


SCENARIOS = [unpack]
