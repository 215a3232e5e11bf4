"""The differential test, on as many graphs as there are operations to draw from."""

import pytest
import torch

from pyrouq.compiler import native
from pyrouq.compiler.native import codegen
from tests.compiler import random_graphs

pytestmark = pytest.mark.skipif(native.find_compiler() is None, reason="needs a C++ compiler")


@pytest.mark.slow
def test_random_graphs_agree_with_torch():
    assert random_graphs.failures(range(len(random_graphs.OPERATIONS))) == []


def test_a_constant_that_ends_in_zeros_is_copied_whole():
    assert random_graphs.failures([715, 1164, 2217]) == []


def test_it_notices_a_division_by_the_reciprocal(monkeypatch, tmp_path):
    def by_reciprocal(call):
        return native.elementwise.apply(call, "({0} * (1 / {1}))", *call.args[:2])

    monkeypatch.setenv("PYROUQ_CACHE", str(tmp_path))
    monkeypatch.setitem(codegen.RULES, "div", by_reciprocal)
    graph = random_graphs.RandomGraph(0)
    graph.steps, graph.dtype = [("weeks", 1, 0)], torch.float64
    pair, indices = graph.inputs([])
    inputs = [torch.full_like(pair, 49), indices]
    (found,) = random_graphs.compiled(lambda *args: [graph(*args)], [pair, indices])(*inputs)
    assert random_graphs.disagreement(graph, inputs, found)


def test_a_long_program_is_the_same_when_it_is_run_from_a_table(monkeypatch, tmp_path):
    def fn(a):
        for t in range(40):
            a = torch.cat([a[1:].sin(), a[t % 3, None] + a.sum()])
        return [a]

    monkeypatch.setenv("PYROUQ_CACHE", str(tmp_path))
    monkeypatch.setattr(codegen, "_LONG_PROGRAM", 50)
    start = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)
    torch.testing.assert_close(random_graphs.compiled(fn, [start])(2 * start), fn(2 * start))
    assert "switch" in next(tmp_path.glob("*/*.cpp")).read_text()
