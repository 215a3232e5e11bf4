"""The codec on arbitrary values, and files that are not as they should be."""

import json
import pickle
import signal
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pyrouq as uq
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.fitting.storage import netcdf, save
from pyrouq.fitting.storage.codec import Reader, Writer

labels = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text())
arrays = hnp.arrays(
    st.sampled_from([bool, np.uint8, np.int64, np.float16, np.float32, np.float64]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
trees = st.recursive(
    labels | arrays | arrays.map(torch.from_numpy) | labels.map(lambda v: Target(classes=(v,))),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(labels, inner, max_size=3)
        | inner.map(Batch)
    ),
    max_leaves=8,
)


def described(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return [(described(k), described(v)) for k, v in value.items()]
    return type(value), list(map(described, value)) if isinstance(value, list | tuple) else value


def through_json(value):
    writer = Writer()
    text = json.dumps(writer.write(value))
    return Reader(writer.packer.packed()).read(json.loads(text))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(trees)
def test_any_tree_survives_a_file(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree.nc"
    save(tree, path)
    assert described(uq.load(path)) == described(tree)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(9, 0, -2, name="r"),
        pd.Index(["a", "é", None]),
        pd.Index([1, "a", (2, 3)], dtype=object),
        pd.Index([1, None], dtype="Int64"),
        pd.CategoricalIndex(["b", "a"]),
        pd.MultiIndex.from_product([["a", "b"], pd.date_range("2020", periods=2)], names=["k", 0]),
        pd.DatetimeIndex(["2020-03-28", "2020-03-30"], tz="Europe/Paris"),
        pd.period_range("2020-01", periods=3, freq="M"),
        pd.to_timedelta([1, 2], unit="h"),
        pd.interval_range(0, 3),
    ],
    ids=lambda index: str(index.dtype),
)
def test_any_index_survives(index):
    pd.testing.assert_index_equal(through_json(index), index)


@pytest.mark.parametrize(
    "fn",
    [
        dist.Gamma(2.0, 3.0),
        dist.InverseGamma(2.0, 3.0),
        dist.HalfCauchy(2.0).expand([2]).to_event(1),
        dist.Uniform(0.0, 2.0),
        dist.MultivariateNormal(torch.ones(2), 2 * torch.eye(2)),
        dist.MixtureSameFamily(
            dist.Categorical(torch.tensor([0.3, 0.7])), dist.Normal(0.0, torch.tensor([1.0, 2.0]))
        ),
        torch.distributions.Laplace(0.0, 2.0),
    ],
    ids=lambda fn: type(fn).__name__,
)
def test_stock_distributions_survive(fn):
    value = torch.full(fn.event_shape, 0.7)
    torch.testing.assert_close(through_json(fn).log_prob(value), fn.log_prob(value))


@pytest.fixture
def path(tmp_path):
    save({"weights": torch.arange(1000.0)}, tmp_path / "old.nc")
    return tmp_path / "old.nc"


@pytest.mark.parametrize("share", [0, 0.001, 0.3, 0.99])
def test_a_cut_off_file(path, share):
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(uq.InputError, match="cut off or damaged"):
        uq.load(path)


def test_one_changed_number(path):
    one, other = np.float32([500, 501]).tobytes(), np.float32([500, 502]).tobytes()
    path.write_bytes(path.read_bytes().replace(one, other))
    with pytest.raises(uq.InputError, match="checksum"):
        uq.load(path)


def test_foreign_files(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps([1]))
    xr.Dataset({"v": ("n", [1])}).to_netcdf(tmp_path / "b", engine="h5netcdf")
    for name in "ab":
        with pytest.raises(uq.InputError, match="not a pyrouq file"):
            uq.load(tmp_path / name)
    with pytest.raises(uq.InputError, match="no file"):
        uq.load(tmp_path / "c")


def test_a_newer_format(path):
    with h5py.File(path, "r+") as file:
        file["pyrouq"].attrs["format"] = netcdf.FORMAT + 1
    with pytest.raises(uq.InputError, match="Upgrade pyrouq"):
        uq.load(path)


@pytest.mark.parametrize(
    "node",
    [
        {"is": "object", "class": "pathlib.Path", "fields": {}},
        {"is": "own", "class": "Path", "fields": {}},
        {"is": "activation_class", "parts": ["torch"]},
        {"is": "distribution", "parts": ["pyro", "enable_validation", {"is": "dict", "items": []}]},
        {"is": "array", "dtype": "O", "shape": [], "at": [0, 1], "crc": 0},
    ],
)
def test_a_file_can_name_only_what_is_listed(node, path):
    netcdf.write(path, {"value": node}, np.zeros(1, np.uint8), {})
    with pytest.raises(uq.InputError):
        uq.load(path)


KILLED = """
import os, pathlib, signal, sys, numpy
from pyrouq.fitting.storage import save
whole = pathlib.Path.write_bytes
def half(path, data):
    whole(path, data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = half
save(numpy.ones(10**5), sys.argv[1])
"""


@pytest.mark.slow
def test_a_kill_during_save_leaves_the_old_file_whole(path):
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before
    assert uq.load(path)["weights"][999] == 999


def test_a_failed_save_leaves_nothing_behind(path, monkeypatch):
    def full(*args, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", full)
    with pytest.raises(OSError, match="No space"):
        save([1], path)
    assert list(path.parent.iterdir()) == [path]
