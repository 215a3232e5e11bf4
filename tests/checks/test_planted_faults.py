import numpy as np
import pytest

from benchmarks.check_power import TRIALS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LOO is unreliable")
@pytest.mark.parametrize("key", TRIALS, ids=[": ".join(key) for key in TRIALS])
def test_a_correct_model_passes_and_the_fault_is_caught(key):
    assert TRIALS[key](np.random.default_rng(0), False).ok
    assert not TRIALS[key](np.random.default_rng(0), True).ok
