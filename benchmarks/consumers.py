"""What jobs do with models, tables and token files, through the real libraries. Each prints the seconds that it took.

Every rank is one process. It imports its libraries, prints a line, and begins when it reads one.
"""

import importlib
import os
import random
import sys
import time
from pathlib import Path

SHARDS = 3
TABLES = 4
# In tokens of two bytes.
WINDOW = 1025
BATCH = 32


def make_model(folder: str) -> None:
    import torch
    from safetensors.torch import save_file

    for shard in range(SHARDS):
        tensors = {}
        for layer in range(10 * shard, 10 * shard + 10):
            shapes = {"norm": 1, "attention.q": 2048, "attention.o": 2048, "mlp.up": 6144, "mlp.down": 6144}
            for name, rows in shapes.items():
                tensors[f"layers.{layer}.{name}"] = torch.randint(1 << 15, (rows, 2048), dtype=torch.int16)
        save_file(tensors, f"{folder}/model-{shard + 1:05}-of-{SHARDS:05}.safetensors")


def load_model(folder: str) -> None:
    from safetensors import safe_open

    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                shard.get_tensor(name).clone()


def stream_model(url: str) -> None:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files([f"{url}/model-{shard + 1:05}-of-{SHARDS:05}.safetensors" for shard in range(SHARDS)])
        # They are in its own memory already, so it is spared the copy.
        for _ in streamer.get_tensors():
            pass


def make_tables(folder: str) -> None:
    """Each has 20 row groups, and the column `label` is 3.6% of it."""
    import numpy
    import pyarrow
    from pyarrow import parquet

    generator = numpy.random.default_rng(0)
    rows = 2_000_000
    for table in range(TABLES):
        columns = {"label" if at == 11 else f"x{at}": generator.random(rows) for at in range(28)}
        path = f"{folder}/part-{table}.parquet"
        parquet.write_table(pyarrow.table(columns), path, row_group_size=rows // 20, use_dictionary=False)


def read_column(library: str, path: str) -> None:
    if library == "polars":
        importlib.import_module("polars").read_parquet(path, columns=["label"])
    elif library == "pandas":
        importlib.import_module("pandas").read_parquet(path, columns=["label"])
    else:
        from pyarrow import fs, parquet

        remote = fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"]) if library == "s3" else None
        parquet.read_table(path, columns=["label"], filesystem=remote)


def read_windows(path: str, count: str, how: str) -> None:
    """As nanoGPT does, it maps the file again for each batch."""
    import numpy

    starts = random.Random(0).sample(range(os.path.getsize(path) // 2 - WINDOW), k=int(count))
    if how == "announced":
        importlib.import_module("feedfs").announce((path, 2 * start, 2 * WINDOW) for start in starts)
    for first in range(0, len(starts), BATCH):
        tokens = numpy.memmap(path, dtype=numpy.uint16, mode="r")
        for start in starts[first : first + BATCH]:
            tokens[start : start + WINDOW].astype(numpy.int64)


def main() -> None:
    libraries, work, *arguments = sys.argv[1:]
    for library in libraries.split(","):
        importlib.import_module(library)
    print("ready", flush=True)
    input()
    began = time.monotonic()
    globals()[work](*arguments)
    print(time.monotonic() - began, flush=True)


if __name__ == "__main__":
    main()
