"""The same small and large files through each way that users reach feedfs."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import tools
from bucket import BIN, KEY, SECRET, Bucket, serve
from processes import free_port, is_missing, running
from readers import keys_below
from results import Run
from staging import copy

SHAPES = {"8,000 x 20 KB (files/s)": "{20}/{400}=20KB", "16 x 70 MB (MB/s)": "{16}=70MB"}
WAYS: dict[str, tuple[list[str], list[str]]] = {
    "s3://": ([], ["s3://sim"]),
    "gs://": ([], ["gs://sim", "--no-sign-request"]),
    "without privileges": (tools.UNPRIVILEGED, ["s3://sim"]),
    "with a CSI volume's flags": ([], ["s3://sim", "-oread-only=false,allow-other,file-mode=666,index-size=256MiB"]),
}
ANNOUNCE = "import feedfs, sys; feedfs.announce(sys.stdin.read().splitlines())"


def rate(shape: str, files: int, size: int, seconds: float) -> float:
    return (files if "files/s" in shape else size / 1e6) / seconds


def timed(command: Sequence[object], environment: dict[str, str], text: str = "") -> float:
    began = time.monotonic()
    subprocess.run(list(map(str, command)), env=environment, input=text, text=True, check=True, capture_output=True)
    return time.monotonic() - began


def mounts(run: Run) -> None:
    run.scratch.chmod(0o755)
    for shape, dataset in SHAPES.items():
        with serve([dataset]) as bucket:
            for way, (launcher, target) in WAYS.items():
                (home := run.scratch / "home").mkdir()
                words = [shutil.copy(BIN / "feedfs", home), "bench", "imagenet", *target, "--existing", "--json"]
                words += [
                    f"--batch-size={50 if 'files/s' in shape else 1}",
                    "--step-time=0",
                    "--epochs=3",
                    "--page-cache=keep",
                ]
                words += ["--endpoint-url", bucket.endpoint]
                output = subprocess.check_output([*launcher, *words], cwd=home, env=tools.environment(bucket, home))
                first, _, last = json.loads(output)["runs"][0]["epochs"]
                for state, done in (("Cold", first), ("Warm", last)):
                    figure = rate(shape, done["samples"], done["bytes"], done["seconds"])
                    run.record(f"{state}, {way}, {shape}", "feedfs", figure)
                run.clear()


def commands(run: Run) -> None:
    for shape, dataset in SHAPES.items():
        with serve([dataset]) as bucket, run.mount("feedfs", bucket, []) as root:
            seconds = timed([BIN / "feedfs", "warm", root], {})
            paths = [root / key for key in keys_below(root)]
            size = sum(path.stat().st_size for path in paths)
            run.record(f"feedfs warm, {shape}", "feedfs", rate(shape, len(paths), size, seconds))
            if "files/s" in shape:
                python = {"PYTHONPATH": str(Path(__file__).parent.parent / "python")}
                seconds = timed([sys.executable, "-c", ANNOUNCE], python, "\n".join(map(str, paths * 50)))
                run.record("feedfs.announce of 400,000 paths (files/s)", "feedfs", 50 * len(paths) / seconds)


def tls(run: Run) -> None:
    """Staging from MinIO, which shares the machine's cores and adds no delay."""
    if is_missing("minio") or is_missing("s5cmd"):
        return
    bucket, authority = Bucket(f"https://127.0.0.1:{free_port()}", {}), run.scratch / "certs/public.crt"
    authority.parent.mkdir()
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt -subj /CN=benchmark"
    make += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(make.split(), cwd=authority.parent, check=True, capture_output=True)
    environment = tools.environment(bucket, run.scratch)
    server = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    minio = ["minio", "server", "minio", "--certs-dir=certs", f"--address={bucket.endpoint.removeprefix('https://')}"]
    with running(*minio, cwd=run.scratch, env=environment | server):
        time.sleep(3)
        s5cmd = ["s5cmd", f"--endpoint-url={bucket.endpoint}"]
        timed([*s5cmd, "mb", "s3://sim"], environment)
        for number, (shape, dataset) in enumerate(SHAPES.items()):
            with serve([dataset], run.local):
                timed([*s5cmd, "--numworkers=8", "cp", f"{run.local}/", f"s3://sim/{number}/"], environment)
            shutil.rmtree(run.local)
            for tool in ["feedfs", *(tool for tool in ("s5cmd", "rclone") if tool in run.peers)]:
                rates = [rate(shape, *copy(run, tool, bucket, f"{number}/")) for _ in range(2)]
                run.record(f"Staging from MinIO over TLS, {shape}", tool, max(rates))


SCENARIOS = [mounts, commands, tls]
