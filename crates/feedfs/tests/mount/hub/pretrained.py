"""Loads a model of the Hub from a mount, and compares it with what the Hub's own client downloads."""

import feedfs
import torch
from transformers import AutoModel, AutoTokenizer


def embed(place: str) -> torch.Tensor:
    words = AutoTokenizer.from_pretrained(place)("A bucket as a folder.", return_tensors="pt")
    with torch.no_grad():
        return AutoModel.from_pretrained(place)(**words).last_hidden_state


name = "sentence-transformers/all-MiniLM-L6-v2"
# The second joins the first, as another rank would.
with feedfs.mount(f"hf://{name}", "my data"), feedfs.mount(f"hf://{name}", "my data") as root:
    mounted = embed(str(root))
assert mounted.abs().sum() > 0
assert torch.allclose(mounted, embed(name), atol=1e-6)
