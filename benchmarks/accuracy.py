"""Whether `bench` measures the storage and not itself, `advise` foretells it, and watching a mount costs nothing."""

import json
import os
import resource
import shutil
import subprocess
import sys
from signal import SIGCONT, SIGSTOP
from statistics import median

import tools
from bucket import BIN, serve
from experiments import feedfs, seconds, workload
from processes import free_port, is_missing
from readers import drop_page_cache, epoch, keys_below, shuffled
from reading import fill
from results import LOCAL, Run


def fio(run: Run) -> None:
    if is_missing("fio"):
        return
    run.local.mkdir()
    with serve([]) as bucket:
        words = ["bench", workload(run, 32, 140_000_000, 1, 0, 4, epochs=1), run.local, "--page-cache=drop"]
        ours, theirs = [], []
        for _ in range(5):
            ours.append(feedfs(run, bucket, *words)["runs"][0]["epochs"][0])
            files, command = sorted(map(str, run.local.glob("*/train/*"))), ["fio", "--output-format=json"]
            command += ["--rw=read", "--bs=1M", "--readonly", "--file_service_type=sequential", "--group_reporting"]
            for job in range(4):
                command += [f"--name={job}", f"--filename={':'.join(files[job::4])}"]
            drop_page_cache()
            theirs.append(json.loads(subprocess.check_output(command))["jobs"][0]["read"]["bw_bytes"])
        ratio = median(each["bytes"] / each["seconds"] for each in ours) / median(theirs)
        run.record("bench's throughput ÷ fio's", "feedfs", ratio)
        # From RAM, which is the only store here that is fast enough.
        words = ["bench", "unet3d", run.local, "--scale=0.25", "--workers=1", "--checkpoint-size=0", "--epochs=2"]
        last = feedfs(run, bucket, *words, "--page-cache=keep")["runs"][0]["epochs"][1]
        rate = last["bytes"] / last["steps"] / 0.323 * last["au_percentage"] / 100
        run.record("One H100 on unet3d after its first step, MB/s", "feedfs", rate / 1e6)


def dlio(run: Run) -> None:
    """Both read the same 600 files of 2 MB: from local disk, and through a mount of a slow bucket."""
    if is_missing("dlio_benchmark"):
        return
    words = [workload(run, 600, 2_000_000, 4, 0.1, 2, epochs=1), "--existing", "--page-cache=drop"]
    settings = "dataset.format=npz dataset.num_files_train=600 dataset.record_length=2000000 reader.batch_size=4"
    settings += " dataset.record_length_stdev=0 dataset.record_length_resize=0 reader.read_threads=2"
    settings += " train.computation_time=0.1 workflow.checkpoint=False"

    def run_dlio(folder: object, epochs: int) -> float:
        """Returns its CPU seconds. With no epochs, it generates the files."""
        more = f"dataset.data_folder={folder} output.folder={run.scratch}/out train.epochs={max(epochs, 1)}"
        more += f" workflow.generate_data={not epochs} workflow.train={bool(epochs)}"
        command = ["dlio_benchmark", "workload=unet3d_h100", *(f"++workload.{s}" for s in f"{settings} {more}".split())]
        drop_page_cache()
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, cwd=run.scratch, check=True, capture_output=True)
        return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)

    run_dlio(run.local, 0)
    with serve([], total_mbps=40) as bucket:
        with bucket.instant(), run.mount("feedfs", bucket, []) as root:
            shutil.copytree(run.local, root, dirs_exist_ok=True)
        for store, tool in (("fast", LOCAL), ("throttled", "feedfs")):
            with run.mount(tool, bucket, [*tools.FOREVER, "--cache-size=0"]) as root:
                ours = feedfs(run, bucket, "bench", *words, root / "train")["runs"][0]["epochs"][0]
                cpu = run_dlio(root, 1)
            theirs = json.loads((run.scratch / "out/summary.json").read_text())["metric"]["train_au_mean_percentage"]
            run.record(f"Utilization on a {store} target by bench, %", "feedfs", ours["au_percentage"])
            run.record(f"Utilization on a {store} target by DLIO, %", "feedfs", theirs)
            if tool == LOCAL:
                # A second epoch's cost leaves DLIO's start-up out.
                run.record("bench's CPU a sample ÷ DLIO's", "feedfs", ours["cpu_seconds"] / (run_dlio(root, 2) - cpu))


def advice(run: Run) -> None:
    # Files, their size, samples a second, workers, the cache in MB, and the link.
    setups: list[tuple[int, int, int, int, int, dict[str, float]]] = [
        (4000, 60_000, 500, 4, 9999, {}),
        (3000, 200_000, 900, 8, 9999, {"total_mbps": 70}),
        (500, 1_500_000, 120, 4, 9999, {"latency_ms": 90, "connection_mbps": 25}),
        (3000, 150_000, 700, 4, 180, {"latency_ms": 15}),
        (90, 12_000_000, 30, 2, 9999, {"total_mbps": 150}),
        (2500, 300_000, 600, 12, 500, {"latency_ms": 50, "total_mbps": 90}),
    ]
    for number, (files, size, rate, workers, cache, link) in enumerate(setups, 1):
        batch = max(1, rate // 100)
        words = [workload(run, files, size, batch, batch / rate, workers), "s3://sim", "--existing"]
        with serve([f"train/{{{files}}}.bin={size}"], None, **link) as bucket:
            job = [f"--samples-per-second={rate}", f"--workers={workers}", "--epochs=2", f"--cache-size={cache}MB"]
            way = feedfs(run, bucket, "advise", "s3://sim", *job)["ways"][0]
            first, later = seconds(feedfs(run, bucket, "bench", *words, "-o", f"cache-size={cache}MB"))
        run.record(f"advise ÷ bench, set-up {number}, first epoch", "feedfs", way["first_epoch_seconds"] / first)
        run.record(f"advise ÷ bench, set-up {number}, later epoch", "feedfs", way["later_epoch_seconds"] / later)


def watching(run: Run) -> None:
    """Warm reads of a writable mount, in turn with and without `status --watch` and a scrape each second."""
    address = f"127.0.0.1:{free_port()}"
    scraper = f"import time, urllib.request as r\nwhile r.urlopen('http://{address}/metrics').read(): time.sleep(1)"
    with (
        serve(["train/{4000}.jpg=110KB"]) as bucket,
        run.mount("feedfs", bucket, [f"--metrics-address={address}"]) as root,
    ):
        keys, ratios = keys_below(root), []
        fill(bucket, root, keys)
        commands = [[str(BIN / "feedfs"), "status", "--watch", str(root)], [sys.executable, "-c", scraper]]
        watchers = [subprocess.Popen(command, stdout=subprocess.DEVNULL, env={}) for command in commands]
        for seed in range(15):
            rates = []
            for signal in (SIGCONT, SIGSTOP):
                for watcher in watchers:
                    os.kill(watcher.pid, signal)
                rates.append(epoch(root, shuffled(keys, seed) * 8).files_per_second)
            ratios.append(rates[0] / rates[1])
        for watcher in watchers:
            assert watcher.poll() is None
            watcher.kill()
            watcher.wait()
    run.record("Warm reads while watched ÷ unwatched", "feedfs", median(ratios))


SCENARIOS = [fio, dlio, advice, watching]
