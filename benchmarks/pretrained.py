"""Post-hoc last-layer Laplace on all-MiniLM-L6-v2, with a head that is trained here.

    pip install huggingface_hub safetensors "tokenizers<0.23"
    python benchmarks/pretrained.py

The task needs no data set: tell which library the first line of a docstring comes from.
"""

import inspect
import resource
import time

import numpy as np
import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from scipy import signal
from tokenizers import Tokenizer
from torch import nn

import pyrouq as uq

REPOSITORY, TOKENS, EACH = "sentence-transformers/all-MiniLM-L6-v2", 12, 60
PARTS = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


class Classifier(nn.Module):
    """BERT's weights in torch's own encoder layers, mean-pooled, and then a linear head."""

    def __init__(self, saved, classes):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(saved["embeddings.word_embeddings.weight"])
        places, kind = (
            saved[f"embeddings.{n}_embeddings.weight"] for n in ("position", "token_type")
        )
        self.register_buffer("places", places[:TOKENS] + kind[0])
        self.norm = nn.LayerNorm(384, 1e-12)
        self.norm.load_state_dict(
            {k: saved[f"embeddings.LayerNorm.{k}"] for k in ("weight", "bias")}
        )
        self.layers = nn.ModuleList(self.layer(saved, f"encoder.layer.{i}") for i in range(6))
        self.head = nn.Linear(384, classes)

    @staticmethod
    def layer(saved, at):
        layer, state = nn.TransformerEncoderLayer(384, 12, 1536, 0.0, "gelu", 1e-12, True), {}
        for k in ("weight", "bias"):
            state |= {f"{ours}.{k}": saved[f"{at}.{theirs}.{k}"] for ours, theirs in PARTS.items()}
            three = [saved[f"{at}.attention.self.{n}.{k}"] for n in ("query", "key", "value")]
            state[f"self_attn.in_proj_{k}"] = torch.cat(three)
        layer.load_state_dict(state)
        return layer

    def features(self, tokens):
        real, hidden = tokens > 0, self.norm(self.words(tokens) + self.places)
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=~real)
        return (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True)

    def forward(self, tokens):
        return self.head(self.features(tokens))


def first_lines(owner):
    members = [getattr(owner, name) for name in dir(owner) if not name.startswith("_")]
    lines = {(inspect.getdoc(member) or "").partition("\n")[0] for member in members}
    lines = sorted(line for line in lines if len(line) > 20 and "(" not in line)
    return np.random.default_rng(0).permutation(lines)[:EACH].tolist()


def tokens_of(tokenizer, line):
    """Cut or padded to one length, with the closing token kept."""
    *first, last = (token for token in tokenizer.encode(line).ids if token)
    return [*first[: TOKENS - 1], last, *[0] * TOKENS][:TOKENS]


def main():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    groups = [first_lines(owner) for owner in (pd.DataFrame, signal, nn.Module)]
    x = torch.tensor([tokens_of(tokenizer, line) for group in groups for line in group])
    y = torch.tensor([label for label, group in enumerate(groups) for _ in group])
    test = torch.arange(len(y)) % 4 == 0
    torch.manual_seed(0)
    net = Classifier(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), 3).eval()
    with torch.no_grad():
        features = net.features(x)
    optimizer = torch.optim.Adam(net.head.parameters(), 0.01, weight_decay=0.01)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net.head(features[~test]), y[~test]).backward()
        optimizer.step()

    started = time.process_time()
    model = uq.BNN(net, head=uq.heads.Categorical(), stochastic="last", pretrained=True)
    fit = uq.fit(model, x[~test], y[~test], method="laplace", seed=0)
    scores = uq.score(fit.predict(x[test]), y[test], metrics=["accuracy", "nll"])
    plain = (net.head(features[test]).argmax(-1) == y[test]).float().mean()
    print(f"{sum(p.numel() for p in net.parameters()):,} weights, {int((~test).sum())} rows")
    print(f"accuracy {scores['accuracy']:.2f} (the net's own {plain:.2f}), NLL {scores['nll']:.2f}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{time.process_time() - started:.0f} CPU seconds, {peak:.2f} GB at the peak")


if __name__ == "__main__":
    main()
