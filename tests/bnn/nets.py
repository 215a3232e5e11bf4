"""Small nets of every kind, each with inputs for 12 rows and two outputs a row."""

import torch
from torch import nn

ROWS = 12


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.out = kind(2, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.out(self.cell(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(7, 4), nn.Parameter(torch.randn(5, 4))
        self.block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
        self.out = nn.Linear(4, 2)

    def forward(self, tokens):
        return self.out(self.block(self.embed(tokens) + self.position).mean(1))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(4, 2), nn.Linear(5, 2)

    def forward(self, numbers, level):
        return self.out(torch.cat([numbers, self.embed(level)], -1))


class Whole(Mixed):
    def forward(self, x):
        return super().forward(x["numbers"], x["level"])


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.out = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, nodes, edges, labelled=slice(None)):
        h = self.message(nodes).tanh()
        return self.out(h.index_add(0, edges[1], h[edges[0]]))[labelled]


class Pooled(Graph):
    def forward(self, nodes, edges, graph):
        return torch.zeros(ROWS, 2).index_add(0, graph, super().forward(nodes, edges))


class Dense(Graph):
    def forward(self, nodes, adjacency):
        return self.out(adjacency @ self.message(nodes).tanh())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2)
        self.b.weight, self.again = self.a.weight, self.a

    def forward(self, x):
        return self.out(self.again(self.b(self.a(x).tanh()).tanh()))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.sd, self.body = nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(3, 4)

    def forward(self, x):
        h = self.body(x).tanh()
        return self.mean(h).squeeze(-1), self.sd(h)


def convolutional():
    norm = nn.BatchNorm2d(2)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    conv = nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect")
    rest = nn.ReLU(), nn.Dropout2d(0.2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2)
    return nn.Sequential(conv, norm, *rest)


def _numbers(*shape):
    return torch.randn(ROWS, *shape)


def _mixed():
    return {"numbers": _numbers(3), "level": torch.randint(4, (ROWS,))}


_MAKERS = {
    "conv": lambda: (convolutional(), _numbers(1, 4, 4)),
    "lstm": lambda: (Recurrent(nn.LSTM), _numbers(4, 2)),
    "gru": lambda: (Recurrent(nn.GRU), _numbers(4, 2)),
    "transformer": lambda: (Transformer(), torch.randint(7, (ROWS, 5))),
    "dict": lambda: (Mixed(), _mixed()),
    "whole-dict": lambda: (Whole(), _mixed()),
    "tuple": lambda: (Mixed(), tuple(_mixed().values())),
    "graph": lambda: (Graph(), (_numbers(3), torch.randint(ROWS, (2, 30)))),
    "dense-graph": lambda: (Dense(), (_numbers(3), torch.rand(ROWS, ROWS))),
    "part-labelled-graph": lambda: (
        Graph(),
        (torch.randn(20, 3), torch.randint(20, (2, 30)), torch.randperm(20)[:ROWS]),
    ),
    "whole-graphs": lambda: (
        Pooled(),
        (torch.randn(36, 3), torch.randint(36, (2, 30)), torch.arange(36) // 3),
    ),
    "tied": lambda: (Tied(), _numbers(3)),
    "branches": lambda: (Branches(), _numbers(3)),
}
KINDS = list(_MAKERS)


def make(kind):
    """A net, its inputs and a target."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return *_MAKERS[kind](), torch.randn(ROWS)


def call(net, x):
    """The net's outputs, the plain way."""
    if isinstance(x, torch.Tensor) or isinstance(net, Whole):
        outputs = net(x)
    else:
        outputs = net(**x) if isinstance(x, dict) else net(*x)
    return torch.column_stack(outputs) if isinstance(outputs, tuple) else outputs
