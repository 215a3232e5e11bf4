"""A DataLoader gives the fit that its rows would give, without holding them."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pyrouq as uq
from pyrouq.data import stream as loader
from pyrouq.data.batch import Batch
from pyrouq.data.stream import Stream, Survey
from pyrouq.inference.registry import NAMED
from tests.scale.cases import conjugate, errors, linear_model, small_net, table

X, Y = table(4000)
BRIEFLY = {"method": uq.MAP(steps=30), "seed": 0}


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(loader, "_MOST_ROWS", 500)


class Made(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def loader_of(make):
    return DataLoader(Made(make), batch_size=None, collate_fn=lambda item: item)


def in_batches(x, y, size=400):
    return loader_of(lambda: ((x[i : i + size], y[i : i + size]) for i in range(0, len(y), size)))


def test_svi_finds_the_conjugate_posterior_of_all_the_rows():
    fit = uq.fit(linear_model(), in_batches(X, Y), method=uq.SVI(steps=1500), seed=0)
    mean_error, sd_error = errors(fit.posterior["w"], X, Y)
    # The last 30 passes are averaged. On the sample alone the errors would be about 3 and 1.
    assert mean_error < 3 / 30**0.5
    assert sd_error < 0.2
    assert fit.info["streamed_rows"] == len(Y)


@pytest.mark.parametrize("method", [uq.MAP(steps=600), uq.SGHMC(steps=1500, draws=100)])
def test_other_methods_find_its_centre(method):
    fit = uq.fit(linear_model(), in_batches(X, Y), method=method, seed=0)
    assert errors(fit.posterior["w"], X, Y)[0] < 0.6


@pytest.mark.parametrize("name", [name for name, m in NAMED.items() if not m.least_streamed_steps])
def test_methods_that_need_all_rows_refuse(name):
    with pytest.raises(uq.UnsupportedError, match=r"needs all the rows at once.*'svi'"):
        uq.fit(small_net(), in_batches(X, Y), method=name)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (small_net(), uq.SVI(steps=100, draws=50)),
        (small_net(), uq.Ensemble(2, steps=100)),
        (small_net(), uq.Dropout(0.05, steps=100, draws=50)),
        (small_net(), uq.SWAG(steps=200, draws=50)),
        (uq.GP(inducing=16), uq.SVI(steps=30, draws=50)),
    ],
    ids=["svi", "ensemble", "dropout", "swag", "sparse gp"],
)
def test_packaged_models_learn_from_all_the_rows(model, method):
    passes = []
    counted = loader_of(lambda: passes.append(None) or in_batches(X, Y))
    fit = uq.fit(model, counted, method=method, seed=0)
    assert len(passes) > 2
    x, y = table(300, seed=1)
    assert uq.score(fit.predict(x), y)["rmse"] < 1.2  # The noise is 1, and the target's sd 1.5.


def test_a_stream_resumes_and_knows_a_change_outside_its_sample(tmp_path):
    options = BRIEFLY | {"checkpoint": tmp_path / "c"}
    first, again = (uq.fit(linear_model(), in_batches(X, Y), **options) for _ in range(2))
    assert again.posterior.equals(first.posterior)
    for row in range(3):
        moved = X.copy()
        moved[row, 0] += 1
        with pytest.raises(uq.InputError, match="differs in its data"):
            uq.fit(linear_model(), in_batches(moved, Y), **options)


def test_each_row_comes_once_in_a_pass_whatever_the_sizes():
    def read(seed):
        return (Batch(y=rows) for rows in torch.arange(100).split(13))

    source, seen = Stream(read, (100,), 20).minibatches(20, seed=0, taken=0), []
    while len(seen) < 100:
        batch, rows = next(source)
        seen += batch.y[rows].flatten().tolist()
    assert sorted(seen) == list(range(100))


def test_a_stock_loader_with_text_labels_and_a_class_that_is_in_one_row():
    labels = np.where(Y > 0, "up", "down").astype(object)
    labels[-1] = "rare"
    rows = list(zip(torch.tensor(X[-1500:]), labels[-1500:], strict=True))
    stock = DataLoader(rows, batch_size=100, shuffle=True)
    state = torch.get_rng_state()
    first, second = (uq.fit(small_net(), stock, method=uq.MAP(steps=90), seed=0) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    prediction = first.predict(X[:1000])
    assert prediction.classes == ("down", "rare", "up")
    assert (prediction.label == labels[:1000]).mean() > 0.7
    assert prediction.probs.equals(second.predict(X[:1000]).probs)


def test_tables_in_large_units_with_a_rare_category():
    frame = pd.DataFrame({"time": 1e9 + 100 * X[:, 0], "b": X[:, 1], "kind": "common"})
    frame.loc[::2, "kind"], frame.loc[3333, "kind"] = "usual", "rare"
    y = pd.Series(5000 + 30 * Y)
    fit = uq.fit(uq.BNN(hidden=()), in_batches(frame, y), method=uq.MAP(steps=400), seed=0)
    truth = 5000 + 30 * X[:200] @ [1.0, -0.5]
    assert np.abs(fit.predict(frame[:200]).mean - truth).mean() < 4 * 30 * (4 / len(Y)) ** 0.5


def test_what_needs_the_rows_is_refused_and_the_rest_works(tmp_path):
    fit = uq.fit(linear_model(), in_batches(X, Y), method=uq.SVI(steps=30), seed=0)
    for needs_rows in (
        fit.predict,
        lambda: fit.to_arviz(groups=["log_likelihood"]),
        lambda: uq.checks.loo_pit(fit),
    ):
        with pytest.raises(uq.UnsupportedError, match="streamed"):
            needs_rows()
    assert "w" in fit.to_arviz().posterior
    fit.save(tmp_path / "fit.nc")
    again = uq.load(tmp_path / "fit.nc", linear_model())
    assert again.predict(X[:5]).mean.equals(fit.predict(X[:5]).mean)


def test_a_small_loader_is_kept_in_memory_for_any_method():
    small = DataLoader(TensorDataset(*map(torch.tensor, (X[:200], Y[:200]))), 32, shuffle=True)
    fit = uq.fit(linear_model(), small, method="laplace", seed=0)
    np.testing.assert_allclose(
        fit.posterior["w"].mean("draw")[0], conjugate(X[:200], Y[:200])[0], 1e-5
    )
    for rows in (None, small):
        with pytest.raises(uq.InputError, match="no fixed order"):
            fit.predict(rows)


def test_a_small_loader_that_augments_is_streamed_in_the_users_dtype():
    dtypes = set()

    def make():
        dtypes.add((noise := torch.randn(100, 2)).dtype)
        yield X[:100] + noise.numpy(), Y[:100]

    assert uq.fit(linear_model(), loader_of(make), **BRIEFLY).info["streamed_rows"] == 100
    assert dtypes == {torch.float32}


def test_doubts():
    order = np.argsort(Y)
    with pytest.warns(uq.UQWarning, match="come in an order"):
        uq.fit(linear_model(), in_batches(X[order], Y[order]), **BRIEFLY)
    with pytest.warns(uq.UQWarning, match="see 50% of the data"):
        uq.fit(linear_model(), in_batches(X, Y), method=uq.MAP(steps=5), seed=0)


def test_bad_streams():
    once = iter(in_batches(X, Y))
    holed, counts = X.copy(), np.abs(Y).round()
    holed[3900, 0], counts[3900] = np.nan, 0.5
    ragged = [(X[:400], Y[:400]), (X[400:800, :1], Y[400:800])]
    for model, x, options, message in [
        (linear_model(), loader_of(lambda: once), {}, "start afresh"),
        (linear_model(), loader_of(list), {}, "no rows"),
        (linear_model(), loader_of(lambda: [(X, Y, Y)]), {}, "gives 3 things"),
        (linear_model(), loader_of(lambda: [(X, Y[:5])]), {}, "one entry for each row"),
        (linear_model(), loader_of(lambda: ragged), {}, "Pad them"),
        (linear_model(), in_batches(holed, Y), {}, "row 3,200 as row 0.*row 700"),
        (uq.BNN(head=uq.heads.Poisson()), in_batches(X, counts), {}, r"0\.5"),
        (linear_model(), in_batches(X, Y), {"y": Y}, "leave out y"),
        (linear_model(), in_batches(X, Y), {"weights": Y**2}, "weights= needs"),
        (uq.GP(), in_batches(X, Y), {}, "exact GP"),
    ]:
        with pytest.raises(uq.InputError, match=message):
            uq.fit(model, x, **BRIEFLY | options)


def test_the_rows_held_do_not_grow_with_the_stream():
    def peak(batches):
        made = loader_of(lambda: (table(500, seed) for seed in range(batches)))
        tracemalloc.start()
        source = loader.Loader(made)
        assert Survey.of(source.chunks(0), [0]).n_rows == 500 * batches
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(300) < 2 * peak(10)


class Flipping(TensorDataset):
    reads = 0

    def __getitem__(self, at):
        self.reads += 1
        x, y = super().__getitem__(at)
        return x.flip(0) if torch.rand(()) < 0.5 else x, y


def test_an_augmentation_that_only_moves_values_is_read_on_every_pass():
    rows = Flipping(torch.tensor(X[:100]), torch.tensor(Y[:100]))
    fit = uq.fit(linear_model(), DataLoader(rows, 50, shuffle=True), compile=False, **BRIEFLY)
    assert fit.info["streamed_rows"] == 100 and rows.reads >= 30 * 50


def test_a_checksum_knows_each_value_s_row_and_column_but_not_the_rows_order():
    def checksum(x, y):
        return Survey.of([loader.Rows.of(x, y)], [0]).checksum

    x, y = np.eye(4), np.arange(4.0)
    assert checksum(x, y) == checksum(x[::-1], y[::-1])
    assert len({checksum(x, y), checksum(x[:, ::-1], y), checksum(x, y[[1, 0, 2, 3]])}) == 3


class PerWorker(IterableDataset):
    def __init__(self, sharded, noise=0.0):
        self.sharded, self.noise = sharded, noise

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = slice(worker.id, 90, worker.num_workers) if self.sharded else slice(90)
        return zip(X[own] + self.noise * torch.randn(()).item(), Y[own], strict=True)


@pytest.mark.parametrize("sharded", [False, True])
def test_each_row_counts_once_however_many_workers_give_it(sharded):
    rows = DataLoader(PerWorker(sharded), 20, num_workers=2)
    assert uq.fit(linear_model(), rows, compile=False, **BRIEFLY).info["loaded_rows"] == 90


def test_workers_that_may_give_augmented_copies_are_doubted():
    rows = DataLoader(PerWorker(False, noise=0.1), 60, num_workers=2)
    with pytest.warns(uq.UQWarning, match="each counts 2 times"):
        uq.fit(linear_model(), rows, method=uq.MAP(steps=3), seed=0, compile=False)


def test_a_stacked_gp_streams():
    model = uq.StackedGP(inducing=4)
    fit = uq.fit(
        model, in_batches(X[:800], Y[:800]), method=uq.SVI(steps=4, draws=4), seed=0, compile=False
    )
    assert fit.info["streamed_rows"] == 800 and np.isfinite(fit.predict(X[:2]).mean).all()
