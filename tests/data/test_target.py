"""Reading the target, and finding the step that it was rounded to."""

import numpy as np
import pandas as pd
import pytest

from pyrouq.data.target import Target, holds_integers, holds_labels, resolution
from pyrouq.errors import InputError

NORMAL = np.random.default_rng(0).normal(size=400)


@pytest.mark.parametrize("step", [1.0, 0.25, 1 / 3, 0.1, 0.01, 0.001])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_grid_is_found_despite_a_few_values_off_it(step, dtype):
    values = step * np.round((5 + NORMAL) / step)
    values[:6] = [5.00037, 4.9123456, 5.5005, 5.5005, 6.0001, 3.3333]
    assert resolution(values.astype(dtype).astype(float)) == pytest.approx(step, rel=1e-3)


@pytest.mark.parametrize(
    "values",
    [
        NORMAL,
        NORMAL[:3],
        np.r_[NORMAL[:4] * 1e-3, 100 + NORMAL[4:8] * 1e-3],
        np.r_[np.zeros(380), np.exp(NORMAL[:20])],
        np.array([100.0, 200.0, 300.0]),
        np.repeat([0.0, 100.0], 50),
        np.tile(NORMAL[:50], 3),
        np.ones(5),
    ],
)
def test_without_a_grid_the_floor_is_small(values):
    assert resolution(values) / np.sqrt(12) <= 0.04 * values.std()


def test_two_rounded_clusters_have_the_step_and_not_the_distance():
    assert resolution(np.round(NORMAL) + 100 * (np.arange(400) % 2)) == 1


def test_several_targets_are_matched_by_name():
    table = pd.DataFrame({"a": [1.0, 2.0], "b": [30.0, 50.0]})
    target = Target.of_numbers(table)
    assert (target.loc, target.scale) == ((1.5, 40), (0.5, 10))
    assert target.read(table[["b", "a"]]).tolist() == [[1, 30], [2, 50]]


def test_labels_keep_their_type_and_order():
    ordered = pd.Categorical(["high", "low"], ["low", "unused", "high"])
    assert Target.of_classes(ordered).classes == ("low", "high")
    assert Target.of_classes([True, False]).classes == (False, True)
    assert Target.of_classes([1, 2], classes=[2, 1]).read(np.array([[1.0], [2.0]])).tolist() == [
        1,
        0,
    ]
    assert holds_labels(pd.Series([True, None])) and not holds_labels(pd.Series([1, None, 2.5]))
    assert holds_integers(pd.Series([1, None], dtype="Int64")) and not holds_integers([1.0])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Target.of_numbers([1.0, np.nan]), "nan in row 1"),
        (lambda: Target.of_numbers(pd.Series([1.0, np.inf], ["p", "q"])), "inf in row 'q'"),
        (lambda: holds_labels(pd.Series([1.5, 2.5, "lost", 4.0])), "row 2 has 'lost'"),
        (lambda: holds_labels(["1.5", "2.5"]), "numbers as text"),
        (lambda: holds_labels(pd.date_range("2020", periods=2)), "dates"),
        (lambda: Target.of_classes([0.5, 1.0]), "0.5 in row 0"),
        (lambda: Target.of_classes(["a", "a"]), "only one class"),
        (lambda: Target.of_classes(["a", None, "b"]), "empty in row 1"),
        (lambda: Target.of_classes(np.arange(100)), "100 classes in 100 rows"),
        (lambda: Target.of_classes(np.eye(3)), "one-hot"),
        (lambda: Target.of_classes(["a", "b"]).read(["a", "c"]), "'c' in row 1"),
    ],
)
def test_bad_targets_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
