import numpy as np
import pandas as pd
from scipy import stats

import pyrouq as uq
from pyrouq.cli import main


def test_a_saved_stack_gives_quantiles_tail_probabilities_and_a_notice(tmp_path, capsys):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.uniform(0, 1, 50), "b": rng.uniform(0, 1, 50)})
    y, model = x.a + rng.normal(size=50), uq.BNN(hidden=[], head=uq.heads.Gaussian())
    method = uq.MAP(20, starts=1)
    fits = [uq.fit(model, x[[name]], y, method=method, compile=False) for name in "ab"]
    uq.stack(fits, weights=[1, 0]).save(tmp_path / "stack.nc")
    new = pd.DataFrame({"b": [0.5, 0.5], "a": [0.5, 90.0]})
    new.to_csv(tmp_path / "new.csv", index=False)
    files = [tmp_path / "stack.nc", tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    assert main(["predict", *map(str, files), "--quantiles", "0.025", "--above", "1.5"]) == 0
    found, pred = pd.read_csv(tmp_path / "out.csv"), fits[0].predict(new)
    law = stats.norm(pred.mean, pred.sd)
    np.testing.assert_allclose(found["quantile_0.025"], law.ppf(0.025), rtol=1e-5)
    np.testing.assert_allclose(found["prob_above_1.5"], law.sf(1.5), atol=1e-6)
    assert list(found.unusual) == [0, 1] and "'a' is 90" in capsys.readouterr().err
