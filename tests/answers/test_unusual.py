import numpy as np
import pandas as pd
import pytest

import pyrouq as uq
from pyrouq.data.familiar import Familiar


def houses(rng, n):
    area = rng.lognormal(7.3, 0.4, n)
    table = pd.DataFrame({"area": area, "rooms": area / 300 * rng.lognormal(0, 0.08, n)})
    table["kind"] = pd.Categorical(rng.choice(["flat", "house"], n), ["flat", "house"])
    floors = np.where(table.kind == "flat", rng.choice(["low", "high"], n), "low")
    table["floor"] = pd.Categorical(floors, ["high", "low"])
    return table.assign(**{f"idle{i}": rng.normal(size=n) for i in range(4)})


@pytest.mark.parametrize("n", [100, 400, 3000])
def test_about_one_ordinary_row_in_a_hundred_is_flagged(n):
    rng = np.random.default_rng(n)
    rates = [
        (Familiar.learn(houses(rng, n)).reasons(houses(rng, 1000)) != "").mean() for _ in range(8)
    ]
    assert 0.004 < np.mean(rates) < 0.025


def test_a_hollow_is_seen():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 7, 400)
    ring = pd.DataFrame({"a": np.cos(angle), "b": np.sin(angle)}) + 0.05 * rng.normal(size=(400, 2))
    centre, edge = Familiar.learn(ring).reasons(pd.DataFrame({"a": [0.0, 1.0], "b": [0.0, 0.0]}))
    assert "no training row is near" in centre and not edge


@pytest.mark.parametrize("data", [True, False])
def test_each_kind_of_odd_row_is_named_also_after_loading(data, tmp_path):
    rng = np.random.default_rng(0)
    x = houses(rng, 400)
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    y = x.area + 100 * rng.normal(size=400)
    uq.fit(model, x, y, method=uq.MAP(5, starts=1), compile=False).save(tmp_path / "f", data=data)
    usual = {"area": 1500.0, "rooms": 5.0, "kind": "house", "floor": "low"}
    usual |= {f"idle{i}": 0.0 for i in range(4)}
    changes = [{}, {"area": -500.0}, {"area": 900.0, "rooms": 8.0}, {"floor": "high"}]
    with pytest.warns(uq.UQWarning, match="never saw"):
        rows = pd.DataFrame([usual | change for change in [*changes, {"kind": "boat"}]])
        pred = uq.load(tmp_path / "f").predict(rows)
    table, why = pred.to_dataframe(), pred.unusual.why.values
    assert list(table)[-2:] == ["median", "unusual"] and list(table.unusual) == [0, 1, 1, 1, 1]
    assert "'area' is -500" in why[1] and "'area'" in why[2] and "'rooms'" in why[2]
    assert "'floor'" in why[3] and "'boat'" in why[4]
    assert "4 of 5 rows" in pred.notice and "'area' is -500" in repr(pred)


def test_a_target_among_the_inputs_gets_a_notice():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"age": rng.normal(size=60)})
    y = x.age + 0.3 * rng.normal(size=60)

    def notices(head, x, y):
        fit = uq.fit(uq.BNN(hidden=[], head=head), x, y, method=uq.MAP(2, starts=1), compile=False)
        return [text for text in fit.info["notices"] if "gives the target" in text]

    assert not notices(uq.heads.Gaussian(), x, y)
    assert "'logged'" in notices(uq.heads.Gaussian(), x.assign(logged=np.log(y + 9)), y)[0]
    coded = x.assign(status=np.where(y > 0, "sick", "well"))
    assert "'status'" in notices(uq.heads.Bernoulli(), coded, y > 0)[0]
