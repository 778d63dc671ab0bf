"""`write FOLDER` saves something with each library, and `check FOLDER` loads it all again."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

ARRAY = np.random.default_rng(0).random((3000, 1000))
STATE = {"weight": torch.from_numpy(ARRAY), "bias": torch.arange(10)}
TABLE = pa.table({"x": ARRAY.ravel()})


def write():
    torch.save({"old": 1}, "model.pt")
    torch.save(STATE, "model.pt")
    dcp.save(STATE, checkpoint_id="step.tmp")
    os.rename("step.tmp", "step")
    for _ in range(2):
        safetensors.torch.save_file(STATE, "model.safetensors")
        assert torch.equal(safetensors.torch.load_file("model.safetensors")["bias"], STATE["bias"])
    pq.write_table(TABLE, "table.parquet")
    np.save("array.npy", ARRAY)
    np.savez("arrays.npz", a=ARRAY, b=ARRAY[0])
    mapped = np.memmap("mapped.bin", ARRAY.dtype, "w+", shape=ARRAY.shape)
    mapped[:] = ARRAY
    mapped.flush()
    del mapped
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("a", ARRAY.shape, ARRAY.dtype)[2000:] = ARRAY[2000:]
    with h5py.File("data.h5", "r+") as file:
        file["a"][:2000] = ARRAY[:2000]

    with SummaryWriter("runs") as writer:
        for step in range(300):
            writer.add_scalar("loss", step, step)
    for line in ("one", "two"):
        logging.basicConfig(filename="train.log", format="%(message)s", force=True)
        logging.warning(line)

    with filelock.FileLock("job.lock"):
        contender = "import filelock; filelock.FileLock('job.lock').acquire(timeout=0.2)"
        assert b"Timeout" in subprocess.run([sys.executable, "-c", contender], capture_output=True).stderr
    with tempfile.TemporaryFile(dir=".") as scratch:
        scratch.write(b"scratch")
        scratch.seek(0)
        assert scratch.read() == b"scratch"
    for text in ("first", "second"):
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write(text)
        os.replace(file.name, "config.json")
    local = Path(tempfile.mkdtemp())
    (local / "inner").mkdir()
    (local / "inner" / "é +%.txt").write_text("moved")
    shutil.move(local, "moved")
    shutil.copy2("array.npy", "copy.npy")
    shutil.copytree("moved", "doomed")
    shutil.rmtree("doomed")

    # The calls that huggingface_hub makes for a download.
    os.makedirs("hub/blobs")
    os.makedirs("hub/snapshots/main")
    assert shutil.disk_usage("hub").free > 0
    with open("hub/blobs/é.incomplete", "ab") as file:
        file.write(b"blob")
    os.rename("hub/blobs/é.incomplete", "hub/blobs/é")
    os.symlink("../../blobs/é", "hub/snapshots/main/model")


def check():
    loaded = {name: torch.zeros_like(tensor) for name, tensor in STATE.items()}
    dcp.load(loaded, checkpoint_id="step")
    for state in (loaded, torch.load("model.pt", mmap=True), safetensors.torch.load_file("model.safetensors")):
        assert all(torch.equal(state[name], STATE[name]) for name in STATE)
    assert pq.read_table("table.parquet") == TABLE
    with h5py.File("data.h5") as file:
        arrays = [file["a"][:], np.load("array.npy"), np.load("copy.npy", mmap_mode="r"), np.load("arrays.npz")["a"]]
    for array in [*arrays, np.fromfile("mapped.bin").reshape(ARRAY.shape)]:
        assert np.array_equal(array, ARRAY)
    assert [event.step for event in EventAccumulator("runs").Reload().Scalars("loss")] == list(range(300))
    texts = {"train.log": "one\ntwo\n", "config.json": "second", "moved/inner/é +%.txt": "moved"}
    for path, text in (texts | {"hub/snapshots/main/model": "blob"}).items():
        assert Path(path).read_text() == text
    assert not [name for name in os.listdir() if "tmp" in name or name == "doomed"]


os.chdir(sys.argv[2])
{"write": write, "check": check}[sys.argv[1]]()
