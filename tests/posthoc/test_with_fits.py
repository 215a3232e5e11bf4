import numpy as np
import pytest
import torch

import pyrouq as uq
from pyrouq import posthoc

RNG = np.random.default_rng(0)
NUMBERS = uq.Prediction.from_gaussians(RNG.normal(size=(3, 60)), 1.0), RNG.normal(size=60)
CLASSES = uq.Prediction.from_probs(RNG.random(60), ["a", "b"]), RNG.choice(["a", "b"], 60)
GROUPS = np.arange(60) % 2


@pytest.mark.parametrize(
    ("learn", "use"),
    [
        *(
            (lambda m=m: uq.recalibrate(*CLASSES, m), lambda f: f(CLASSES[0]).probs)
            for m in ("temperature", "platt", "isotonic")
        ),
        *(
            (lambda m=m: uq.recalibrate(*NUMBERS, m), lambda f: f(NUMBERS[0]).quantile(0.9))
            for m in ("scale", "isotonic")
        ),
        (lambda: uq.conformalize(*NUMBERS, groups=GROUPS), lambda f: f(NUMBERS[0], GROUPS)[1]),
        (lambda: uq.conformalize(*CLASSES, method="aps", by_class=True), lambda f: f(CLASSES[0])),
        (lambda: posthoc.percentile(NUMBERS[0]), lambda f: f(NUMBERS[0])),
    ],
)
def test_what_is_learnt_survives_a_file(learn, use, tmp_path):
    learnt = learn()
    learnt.save(tmp_path / "learnt.nc")
    assert use(uq.load(tmp_path / "learnt.nc")).equals(use(learnt))


def test_features_and_augmentation_of_a_fit():
    x, y = RNG.normal(5, 3, (60, 2)), CLASSES[1]
    fit = uq.fit(uq.BNN(hidden=[3]), x, y, method=uq.MAP(steps=5, starts=1), seed=0)
    features = torch.tensor(posthoc.layer_features(fit)(x))
    weight, bias = (
        torch.tensor(fit.posterior[n].values[0, 0]).double() for n in ("2.weight", "2.bias")
    )
    np.testing.assert_allclose(
        (features @ weight.T + bias).softmax(1), fit.predict(x).probs, atol=1e-5
    )
    moved = posthoc.augment(fit, x, lambda rows: rows + 1, n=2)
    np.testing.assert_allclose(moved.probs, fit.predict(x + 1).probs)
