"""feedfs and its peers, each with the settings that suit it best. Peers are found on PATH."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bucket import BIN, KEY, SECRET, Bucket

MOUNTS = ["mount-s3", "gcsfuse", "rclone", "s3fs"]
BASELINE = "feedfs-baseline"
COPIERS = ["s5cmd", "rclone", "aws"]
READ_ONLY = {"mount-s3": "--read-only", "gcsfuse": "-o ro", "rclone": "--read-only", "s3fs": "-o ro"}
WRITABLE = {
    "mount-s3": "--allow-overwrite --allow-delete",
    "gcsfuse": "",
    # With no delay at all, rclone fails to upload a file that is renamed right after its close.
    "rclone": "--vfs-write-back 1ms --transfers 32 --s3-upload-concurrency 32 --s3-chunk-size 16M --s3-disable-checksum"
    " --s3-copy-cutoff 32M",
    "s3fs": "-o multipart_copy_size=32,singlepart_copy_limit=32",
}
FOREVER = ("--read-only", "--ttl", "-1")
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
# In a mount namespace of its own, where /dev/fuse is open to every user, as it is on most machines.
OPEN_DEVICE = """mkdir -p dev; mount -t tmpfs dev dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
    chown -R 65534 .; exec "$@" """
UNPRIVILEGED = ["unshare", "--mount", "sh", "-ec", OPEN_DEVICE, "sh", *AS_NOBODY]


def environment(bucket: Bucket, home: Path) -> dict[str, str]:
    """Made-up credentials, and no look-up of a cloud's metadata address."""
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWSACCESSKEYID": KEY,
        "AWSSECRETACCESSKEY": SECRET,
        "RCLONE_S3_ENV_AUTH": "true",
        "AWS_REGION": "us-east-1",
        **({"SSL_CERT_FILE": str(home / "certs/public.crt")} if bucket.endpoint.startswith("https") else {}),
        "AWS_EC2_METADATA_DISABLED": "true",
        "GCE_METADATA_HOST": bucket.endpoint.removeprefix("http://"),
        "RCLONE_S3_PROVIDER": "Other",
        "RCLONE_S3_ENDPOINT": bucket.endpoint,
        "RCLONE_S3_LIST_VERSION": "2",
        "RCLONE_S3_NO_CHECK_BUCKET": "true",
    }


def mount_command(tool: str, url: str, at: Path, cache: Path, cache_mib: int | None) -> list[str]:
    def limit(flag: str, unit: str = "") -> str:
        return f"{flag}={cache_mib}{unit}" if cache_mib else ""

    flags = {
        "feedfs": f"mount s3://sim --foreground --endpoint-url {url} {limit('--cache-size', 'MiB')}"
        " --cache-dir CACHE AT",
        "mount-s3": f"sim AT --foreground --force-path-style --endpoint-url {url}"
        f" --metadata-ttl indefinite --cache CACHE {limit('--max-cache-size')}",
        "gcsfuse": "--foreground --disable-autoconfig --machine-type none --anonymous-access --enable-hns=false"
        f" --custom-endpoint {url}/storage/v1/ --implicit-dirs --file-cache-max-size-mb={cache_mib or -1}"
        " --file-cache-cache-file-for-range-read --file-cache-enable-parallel-downloads --metadata-cache-ttl-secs=-1"
        " --stat-cache-max-size-mb=-1 --type-cache-max-size-mb=-1 --kernel-list-cache-ttl-secs=-1"
        " --experimental-enable-json-read --log-severity error --cache-dir CACHE sim AT",
        "rclone": "mount :s3:sim AT --vfs-cache-mode full --dir-cache-time 1000h --attr-timeout 1000h"
        " --vfs-cache-max-age 1000h --use-server-modtime --vfs-fast-fingerprint --vfs-read-chunk-streams 16"
        f" --vfs-read-chunk-size 4M --cache-dir CACHE {limit('--vfs-cache-max-size', 'M')}",
        "s3fs": f"sim AT -f -o url={url},use_path_request_style,listobjectsv2,kernel_cache"
        ",max_stat_cache_size=1000000,stat_cache_expire=100000,multireq_max=64,parallel_count=16 -o use_cache=CACHE",
    }["feedfs" if tool == BASELINE else tool]
    program = str(BIN / "feedfs") if tool == "feedfs" else tool
    return [program, *(word.replace("CACHE", str(cache)) if word != "AT" else str(at) for word in flags.split())]


def copy_command(tool: str, url: str, folder: str, to: Path, checks: bool) -> list[str]:
    """rclone checks MD5s if it is asked to, feedfs wherever there are any, and the others never."""
    rclone = "--transfers 256 --checkers 256 --fast-list --inplace --use-server-modtime --no-check-dest -q"
    rclone += " --s3-no-head-object"
    flags = {
        "feedfs": f"stage s3://sim/{folder} TO --endpoint-url {url}",
        "s5cmd": f"--endpoint-url {url} --log error cp --concurrency 16 s3://sim/{folder}* TO",
        "rclone": f"copy :s3:sim/{folder} TO {rclone} {'' if checks else '--ignore-checksum'}",
        "aws": f"s3 cp --recursive --quiet s3://sim/{folder} TO --endpoint-url {url}",
    }[tool]
    program = str(BIN / "feedfs") if tool == "feedfs" else tool
    return [program, *(f"{to}/" if word == "TO" else word for word in flags.split())]


def version(tool: str) -> str:
    output = subprocess.run([tool, "version" if tool == "s5cmd" else "--version"], capture_output=True, text=True)
    return next(line for line in output.stdout.splitlines() if not line.startswith("{"))


@dataclass
class Mount:
    path: Path
    pid: int

    def memory(self, field: str = "VmHWM") -> int:
        """The daemon's peak resident bytes, or another field of its status."""
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.pid}/status").read_text().splitlines())
        return int(status[field].split()[0]) * 1024


@contextmanager
def mount(
    tool: str,
    bucket: Bucket,
    scratch: Path,
    flags: Sequence[str] = FOREVER,
    cache_mib: int | None = None,
    keep_cache: bool = False,
    writable: bool = False,
) -> Iterator[Mount]:
    """`flags` are for feedfs. The peers never check a name twice, and are read-only unless `writable`."""
    at, cache, log = scratch / f"{tool}.mount", scratch / f"{tool}.cache", scratch / f"{tool}.log"
    at.mkdir(exist_ok=True)
    cache.mkdir(exist_ok=True)
    command = mount_command(tool, bucket.endpoint, at, cache, cache_mib)
    command += flags if tool in ("feedfs", BASELINE) else (WRITABLE if writable else READ_ONLY)[tool].split()
    with log.open("w") as output:
        daemon = subprocess.Popen(command, env=environment(bucket, scratch), stdout=output, stderr=output)
    try:
        while not at.is_mount():
            if daemon.poll() is not None:
                raise RuntimeError(f"{tool} did not mount: {log.read_text()}")
            time.sleep(0.02)
        yield Mount(at, daemon.pid)
    finally:
        subprocess.run(["fusermount3", "-uzq", str(at)])
        try:
            daemon.wait(10)
        except subprocess.TimeoutExpired:
            daemon.kill()
            daemon.wait()
        if not keep_cache:
            shutil.rmtree(cache)
        os.sync()


@contextmanager
def unprivileged_mount(bucket: Bucket, scratch: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields the folder, and the words that run a command where it is seen."""
    scratch.chmod(0o755)
    home = scratch / "home"
    at = home / "mount"
    at.mkdir(parents=True)
    command = mount_command("feedfs", bucket.endpoint, at, home / "cache", None)
    command[0] = str(shutil.copy(command[0], home))
    variables = environment(bucket, home)
    with subprocess.Popen([*UNPRIVILEGED, *command, "--log-level=warn"], cwd=home, env=variables) as daemon:
        try:
            while "fuse.feedfs" not in Path(f"/proc/{daemon.pid}/mounts").read_text().partition(str(at))[2]:
                assert daemon.poll() is None, "feedfs did not mount"
                time.sleep(0.02)
            yield at, ["nsenter", f"--target={daemon.pid}", "--mount", *AS_NOBODY]
        finally:
            daemon.terminate()
    shutil.rmtree(home)
    os.sync()
