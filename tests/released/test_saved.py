"""Files that the release wrote load whole, and predict as they did."""

import json

import numpy as np
import pytest

import pyrouq as uq
from tests.released import saved
from tests.released.saved import FILES, SAVED, SEEDS

RECORDS = json.loads(saved.RECORD.read_text())
# The release called a row's own effect epistemic.
WRONG = {"program-row-latents": ("aleatoric_var", "epistemic_var")}

# These fits are far too short to be any good.
pytestmark = pytest.mark.filterwarnings("ignore::pyrouq.errors.UQWarning")


def assert_as_recorded(found, expected, error=None):
    """New columns may be added."""
    for name, values in expected.items():
        margin = 1e-5 + 1e-4 * np.abs(values) + (5 * error[name] if error else 0)
        close = np.isclose(found[name], values, rtol=0, atol=margin, equal_nan=True)
        assert np.shape(found[name]) == np.shape(values), name
        assert close.all(), f"{name} is {found[name]}, and was {values}"


def assert_predicts_as_recorded(value, name):
    """Where latents are drawn for new rows, the means over seeds agree within Monte Carlo error."""
    sd = RECORDS[name].get("sd", {})
    runs = [saved.predicted(value, SAVED[name].given, seed) for seed in range(SEEDS if sd else 1)]
    found = {column: np.mean([run[column] for run in runs], 0) for column in runs[0]}
    error = {column: np.sqrt(2 / SEEDS) * np.array(values) for column, values in sd.items()}
    right = {k: v for k, v in RECORDS[name]["predicted"].items() if k not in WRONG.get(name, ())}
    assert_as_recorded(found, right, error)


def test_a_row_effect_in_a_released_file_is_noise():
    fit, x = saved.load("program-row-latents"), SAVED["program-row-latents"].given
    means = np.exp(fit.posterior["level"].values.reshape(-1, 1) + 0.6 * x[:, 0] + 0.2**2 / 2)
    split = fit.predict(x).decompose()
    noise = means + means**2 * np.expm1(0.2**2)
    np.testing.assert_allclose(split["aleatoric_var"], noise.mean(0), rtol=1e-4)
    np.testing.assert_allclose(split["epistemic_var"], means.var(0), rtol=1e-3)


@pytest.mark.parametrize("name", SAVED)
def test_a_file_predicts_as_it_did_and_can_be_saved_again(name, tmp_path):
    value = saved.load(name)
    assert_predicts_as_recorded(value, name)
    value.save(tmp_path / "again.nc")
    assert_predicts_as_recorded(saved.load(name, tmp_path / "again.nc"), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SAVED if "posterior" in RECORDS[name]])
def test_a_fit_keeps_its_posterior_and_its_export_and_can_be_diagnosed(name):
    fit = saved.load(name)
    assert isinstance(fit, uq.Fit)
    assert_as_recorded(saved.posterior_means(fit), RECORDS[name]["posterior"])
    groups = saved.exported(fit)
    for group, variables in RECORDS[name]["arviz"].items():
        assert set(variables) <= set(groups[group]), group
    diagnosis = fit.diagnose()
    assert diagnosis.table or diagnosis.notes
    if not SAVED[name].data:  # With no rows to judge by, the verdict is the one in the file.
        assert diagnosis.problems == RECORDS[name]["problems"]


def test_the_files_hold_every_class_that_the_release_can_save():
    assert {path.stem for path in FILES.iterdir()} == SAVED.keys()
    held = set().union(*map(saved.stored_names, FILES.iterdir()))
    assert set(RECORDS["stored classes"]) - held == set()
