"""Three published experiments, scaled down and run with `feedfs bench`. Each also writes a report."""

import json
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tools
from bucket import BIN, Bucket, serve
from readers import keys_below
from results import LOCAL, Run

REPORTS = BIN.parent / "reports"


def feedfs(run: Run, bucket: Bucket, *words: object) -> Any:
    command = [str(BIN / "feedfs"), *map(str, words), "--json"]
    environment = tools.environment(bucket, run.scratch) | {"AWS_ENDPOINT_URL": bucket.endpoint}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def workload(
    run: Run, files: int, size: int, batch: int, step: float, workers: int, epochs: int = 2, steps: int = -1
) -> Path:
    dataset = {"num_files_train": files, "record_length": size}
    reader = {"batch_size": batch, "read_threads": workers}
    train = {"epochs": epochs, "computation_time": step, "total_training_steps": steps}
    path = run.scratch / "workload.yaml"
    path.write_text(json.dumps({"model": f"{files} files", "dataset": dataset, "reader": reader, "train": train}))
    return path


def generate(run: Run, bucket: Bucket, *words: object) -> None:
    """Puts the workload's dataset in the bucket."""
    with bucket.instant():
        feedfs(run, bucket, "bench", *words, "s3://sim", "--epochs=1", "--step-time=0", "--page-cache=keep")


def bench(run: Run, tool: str, bucket: Bucket, words: Sequence[object], label: str = "", flags: str = "") -> Any:
    with run.mount(tool, bucket, ["--read-only", *flags.split()]) as root:
        # Without a listing, some peers look up one name at a time, and take ten times as long.
        with bucket.instant():
            keys_below(root)
        return feedfs(run, bucket, "bench", *words, root, "--page-cache=drop", "--label", label or tool)


def report(name: str, results: list[Any]) -> str:
    REPORTS.mkdir(exist_ok=True)
    page = REPORTS / f"{name}.html"
    command = [str(BIN / "feedfs"), "bench", "--merge", "-", "--report", str(page)]
    subprocess.run(command, input="\n".join(map(json.dumps, results)), text=True, check=True, stdout=subprocess.PIPE)
    return page.read_text()


def seconds(results: Any) -> list[float]:
    return [epoch["seconds"] for epoch in results["runs"][0]["epochs"]]


def scratch_or_mount(run: Run) -> None:
    """IBM's comparison: 3,000 images, for a job that takes 1,000 a second."""
    words, results = [workload(run, 3000, 110_000, 20, 0.02, 8)], []
    with serve([]) as bucket:
        generate(run, bucket, *words)
        began, stage = time.monotonic(), tools.copy_command("feedfs", bucket.endpoint, "", run.local, False)
        subprocess.run(stage, env=tools.environment(bucket, run.scratch), check=True, capture_output=True)
        staging = time.monotonic() - began
        (next(run.local.glob("feedfs-bench-*")) / ".complete").mkdir()
        for tool in [LOCAL, *run.mounts]:
            results.append(bench(run, tool, bucket, words))
            first, later = seconds(results[-1])
            run.record("Scratch or mount: first epoch, with staging, seconds", tool, first + staging * (tool == LOCAL))
            run.record("Scratch or mount: second epoch, seconds", tool, later)
    charts = re.findall(r"<svg.*?</svg>", report("scratch-or-mount", results), re.DOTALL)
    (REPORTS / "epochs.svg").write_text(next(chart for chart in charts if "Seconds an epoch" in chart) + "\n")


def cache_and_workers(run: Run) -> None:
    """Woven by Toyota's job, with 420 of its 700,000 images."""
    words, results = ["detection", "--scale=0.0006", "--epochs=2"], []
    with serve([]) as bucket:
        generate(run, bucket, *words[:2])
        for workers in (4, 8, 12):
            each, work = [*words, f"--workers={workers}"], f"Detection job, {workers} workers, two epochs"
            for tool in run.mounts:
                results.append(bench(run, tool, bucket, each))
                run.record(f"{work}, seconds", tool, sum(seconds(results[-1])))
            results.append(bench(run, "feedfs", bucket, each, "feedfs, no cache", "--cache-size 0"))
            run.record(f"{work} with no cache, seconds", "feedfs", sum(seconds(results[-1])))
    report("cache-and-workers", results)


def accelerators(run: Run) -> None:
    """Memblaze's sweep, with unet3d's steps and samples a fortieth of its size. The disk is the faster store."""
    words, results = [workload(run, 8 * 168, 3_665_000, 7, 0.323, 4, epochs=1, steps=24)], []
    run.local.mkdir()
    with serve([], total_mbps=350) as bucket:
        generate(run, bucket, *words)
        for count in (1, 2, 4, 8):
            for tool in [LOCAL, *run.mounts]:
                results.append(bench(run, tool, bucket, [*words, f"--accelerators={count}"]))
                utilization = results[-1]["runs"][0]["metric"]["train_au_mean_percentage"]
                run.record(f"Cold epoch, accelerators: {count}, utilization %", tool, utilization)
    report("accelerators", results)


SCENARIOS = [scratch_or_mount, cache_and_workers, accelerators]
