"""A fit that is killed goes on from its checkpoint, to the draws that it would have given."""

import itertools
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import pyrouq as uq
from pyrouq.compiler import Gradient, GradientKernel
from pyrouq.inference import chains
from pyrouq.inference.checkpoint import Checkpoint
from tests.scale.cases import METHODS, assert_same_draws, linear_model, table

X, Y = table(100)


class Killed(Exception):
    pass


@dataclass
class Meter:
    """Counts calls of compiled gradients. At `limit`, nothing more is computed or written."""

    calls: int = 0
    limit: float = np.inf


@pytest.fixture
def meter(monkeypatch):
    meter, bind, write, looks = Meter(), GradientKernel.bind, Checkpoint.write, itertools.count()

    def counted(*args, **kwargs):
        at = bind(*args, **kwargs)

        def evaluate():
            meter.calls += 1
            if meter.calls > meter.limit:
                raise Killed
            at.evaluate()

        return Gradient(at.z, at.value, at.grad, evaluate)

    monkeypatch.setattr(GradientKernel, "bind", counted)
    # With chains side by side, chance would decide whether one has ended by the kill.
    monkeypatch.setattr("pyrouq.inference.mcmc.parallel.available_cores", lambda: 1)
    monkeypatch.setattr(Checkpoint, "write", lambda c: meter.calls > meter.limit or write(c))
    monkeypatch.setattr(
        Checkpoint, "due", lambda c, period=None: c.writes and (period == 0 or next(looks) % 3 == 0)
    )
    return meter


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_two_kills_change_nothing_and_the_work_is_kept(name, meter, tmp_path):
    model, method = METHODS[name]
    options = {"method": method, "checkpoint": tmp_path / "fit.npz"}
    whole = uq.fit(model, X, Y, method=method, seed=2)
    total = meter.calls
    for share in (0.6, 0.2):
        meter.calls, meter.limit = 0, share * total
        with pytest.raises(Killed):
            uq.fit(model, X, Y, seed=2, **options)
    meter.calls, meter.limit = 0, np.inf
    resumed = uq.fit(model, X, Y, **options)  # The seed is in the file.
    assert_same_draws(resumed, whole)
    assert meter.calls < 0.7 * total
    assert any("Resuming" in text for text in resumed.info["notices"])
    assert_same_draws(uq.fit(model, X, Y, **options), whole)


def test_a_local_checkpoint_goes_on_on_an_executor(meter, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "_STEPS_IN_A_JOB", 300)
    model, method = METHODS["sghmc"]
    options = {"method": method, "seed": 0}
    whole = uq.fit(model, X, Y, **options)
    meter.calls, meter.limit = 0, meter.calls / 2
    with pytest.raises(Killed):
        uq.fit(model, X, Y, checkpoint=tmp_path / "c", **options)
    meter.limit = np.inf
    assert_same_draws(
        uq.fit(model, X, Y, checkpoint=tmp_path / "c", executor=pool, **options), whole
    )


def test_a_checkpoint_of_another_fit_is_refused_and_left_whole(tmp_path):
    path, method = tmp_path / "c.npz", uq.MAP(steps=5)
    same = {"model": linear_model(), "x": X, "y": Y, "method": method, "seed": 0}
    uq.fit(checkpoint=path, **same)
    before = path.read_bytes()
    last_row_moved = np.append(Y[:-1], Y[-1] + 1e-9)
    for what, change in [
        ("model", {"model": linear_model(0.1001)}),
        ("data", {"y": last_row_moved}),
        ("data", {"x": X[:, ::-1]}),
        ("data", {"weights": np.full(len(Y), 2.0)}),
        ("settings", {"method": replace(method, steps=6)}),
        ("seed", {"seed": 1}),
    ]:
        with pytest.raises(uq.InputError, match=f"differs in its {what}"):
            uq.fit(checkpoint=path, **same | change)
    assert path.read_bytes() == before


def test_a_net_that_a_new_process_initialises_afresh_is_the_same_model(tmp_path):
    def fit(activation, **options):
        net = torch.nn.Sequential(torch.nn.Linear(2, 3), activation, torch.nn.Linear(3, 2))
        method = uq.MAP(steps=5)
        return uq.fit(uq.BNN(net, **options), X, Y, method=method, checkpoint=tmp_path / "c")

    first = fit(torch.nn.Tanh(), stochastic="last")
    assert_same_draws(fit(torch.nn.Tanh(), stochastic="last"), first)
    with pytest.raises(uq.InputError, match="differs in its model"):
        fit(torch.nn.ReLU(), stochastic="last")


def test_files_that_are_no_checkpoints(tmp_path):
    def fit(path):
        return uq.fit(linear_model(), X, Y, method=uq.MAP(steps=5), seed=0, checkpoint=path)

    fit(good := tmp_path / "good.npz")
    with np.load(good, allow_pickle=False) as archive:
        arrays = dict(archive)
    np.savez(tmp_path / "pickled.npz", **arrays, **{"1/z": np.array([{}], dtype=object)})
    np.savez(tmp_path / "foreign.npz", a=X)
    (tmp_path / "cut.npz").write_bytes(good.read_bytes()[:-100])
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for name in ("pickled.npz", "foreign.npz", "cut.npz", "table.csv"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(uq.InputError, match="not a checkpoint"):
            fit(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    for path, message in [(tmp_path, "folder"), (tmp_path / "no/c", "exist"), (True, "name of")]:
        with pytest.raises(uq.InputError, match=message):
            fit(path)


def test_a_method_that_cannot_resume_says_so(tmp_path):
    class Own(uq.MAP):
        resumes = False

    with pytest.raises(uq.UnsupportedError, match="Own cannot resume"):
        uq.fit(linear_model(), X, Y, method=Own(), checkpoint=tmp_path / "c")


@pytest.mark.slow
def test_a_real_kill(tmp_path):
    path, method = tmp_path / "c.npz", "uq.SVI(steps=30_000, batch_size=32)"
    script = (
        "import pyrouq as uq, pyrouq.inference.checkpoint as c\n"
        "from tests.scale.cases import linear_model, table\n"
        "c._PERIOD = 0.01\n"
        f"uq.fit(linear_model(), *table(100), method={method}, seed=0, checkpoint={str(path)!r})"
    )

    def steps_kept():
        slots = Checkpoint(path).slots.values()
        return max((int(slot["done"]) for slot in slots if "sum_z" in slot), default=0)

    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as child:
        while child.poll() is None and not steps_kept():
            time.sleep(0.02)
        child.kill()
    assert 0 < steps_kept() < 30_000
    options = {"method": uq.SVI(steps=30_000, batch_size=32), "seed": 0}
    resumed = uq.fit(linear_model(), X, Y, checkpoint=path, **options)
    assert_same_draws(resumed, uq.fit(linear_model(), X, Y, **options))
