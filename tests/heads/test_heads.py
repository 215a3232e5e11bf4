"""The heads on their own, with no fit."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats

import pyrouq as uq
from pyrouq import heads
from pyrouq.data.batch import Batch
from pyrouq.heads import families
from tests.heads.cases import (
    CASES,
    COUNTS,
    EVERY,
    LABELS,
    PAIR,
    POSITIVE,
    REAL,
    SHARES,
    VOTES,
    N,
    X,
)


def bind(head, y, **per_row):
    return uq.BNN(head=head, hidden=[3]).bind(X, y, **per_row)


def one_draw(bound):
    values = {name: bound.example_trace.nodes[name]["value"] for name in bound.sites}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return {name: value[None] for name, value in (values | bound.start()).items()}


def component(bound, **per_row):
    return bound.predictive(bound.outputs, one_draw(bound), bound.encode(X, **per_row))


def training_loss(head, outputs, y):
    with poutine.trace() as seen, pyro.plate("row", len(outputs)):
        head.observe(outputs, Batch(y=y))
    return -seen.trace.log_prob_sum()


def test_every_public_head_has_a_case():
    assert set(heads.__all__) - {"Head", "Penalized"} == set(CASES)


@pytest.mark.parametrize("name", EVERY)
def test_finite_for_extreme_outputs(name):
    bound = bind(EVERY[name].head, EVERY[name].y)
    width = bound.outputs({k: v[0] for k, v in one_draw(bound).items()}, bound.batch).shape[-1]
    values = torch.tensor([-100.0, -17.0, 0.0, 17.0, 100.0])
    picks = torch.randint(5, (N, width), generator=torch.Generator().manual_seed(0))
    outputs = values[picks]
    outputs[:5] = values[:, None]
    loss = training_loss(bound.head, outputs.requires_grad_(), bound.batch.y)
    assert loss.isfinite() and torch.autograd.grad(loss, outputs)[0].isfinite().all()
    result = bound.component(outputs.detach().double()[None], bound.batch)
    if bound.target.classes:
        assert result.aleatoric_entropy().isfinite().all()
    elif not EVERY[name].lacks:
        assert (result.aleatoric_var() + result.epistemic_var()).isfinite().all()


@pytest.mark.parametrize("name", EVERY)
def test_a_stock_pyro_model(name):
    case = EVERY[name]
    model = uq.BNN(head=case.head, hidden=[3])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert poutine.trace(model).get_trace(X, case.y).log_prob_sum().isfinite()
        assert len(model(X[:7])) == 7


@pytest.mark.parametrize(
    ("head", "y", "message"),
    [
        (heads.Poisson(), np.r_[COUNTS[:-1, 0], 2.5], "2.5 in row 39.*counts"),
        (heads.NegativeBinomial(), pd.Series([1] * 39 + [-1], range(100, 140)), "row 139"),
        (heads.LogNormal(), np.r_[0.0, POSITIVE[1:]], "row 0.*above 0"),
        (heads.Gaussian(), LABELS, "holds labels"),
        (heads.Bernoulli(), LABELS, "3 classes"),
        (heads.Categorical(classes=["ant", "bee"]), LABELS, "'cat'"),
        (heads.MultivariateGaussian(), REAL, "one column"),
        (heads.Proportions(), 100 * SHARES, "add up to 1"),
        (heads.Proportions(), np.eye(3)[np.arange(N) % 3], "zeros="),
        (heads.SoftLabels(), VOTES - 1, "at least 0"),
        (heads.SoftLabels(), LABELS, "Categorical"),
        (EVERY["own"].head, REAL - 300, "Gamma head needs"),
    ],
)
def test_refuses_a_target_it_cannot_take(head, y, message):
    with pytest.raises(uq.InputError, match=message):
        bind(head, y)


@pytest.mark.parametrize(
    "make",
    [
        lambda: heads.Gaussian(noise_sd=-1),
        lambda: heads.Gaussian(noise_sd=dist.Normal(0.0, 1.0)),
        lambda: heads.Heteroscedastic(beta=2),
        lambda: heads.Heteroscedastic(beta=0.5, faithful=True),
        lambda: heads.StudentT(df=0),
        lambda: heads.Mixture(1),
        lambda: heads.Quantile([5, 50, 95]),
        lambda: heads.Quantile(0.5),
        lambda: heads.Evidential(regularizer=-1),
        lambda: heads.Categorical(outputs="softmax"),
        lambda: heads.Categorical(classes=3),
        lambda: uq.BNN(head=heads.Gaussian),
        lambda: uq.BNN(head="gaussian"),
    ],
)
def test_refuses_bad_settings(make):
    with pytest.raises(uq.InputError):
        make()


def test_own_head_whose_shape_would_broadcast_is_refused():
    class Column(heads.Head):
        n_outputs = 1

        def distribution(self, outputs):
            return dist.Normal(outputs, 1.0)

    with pytest.raises(uq.InputError, match="batch and event shapes"):
        bind(Column(), REAL)


@pytest.mark.parametrize("argument", ["y_sd", "offset"])
@pytest.mark.parametrize("name", EVERY)
def test_per_row_arguments_are_honoured_or_refused(name, argument):
    case, values = EVERY[name], np.linspace(0.1, 1, N)
    bound = bind(case.head, case.y)
    if argument not in case.head.takes:
        for call in (bind, lambda _, y, **given: bound.encode(X, y, **given)):
            with pytest.raises(uq.UnsupportedError, match=f"no use for {argument}="):
                call(case.head, case.y, **{argument: values})
        return
    plain, given = component(bound), component(bound, **{argument: values})
    column = torch.tensor(values)[:, None] if bound.head.n_targets > 1 else torch.tensor(values)
    if name.startswith("bounded"):  # They act on the value before it is clipped.
        before, after = plain.fn.fn, given.fn.fn
        moved = after.variance - before.variance if argument == "y_sd" else after.loc - before.loc
        assert np.allclose(moved, column ** (1 + (argument == "y_sd")), rtol=1e-4)
    elif argument == "y_sd":
        assert np.allclose(given.aleatoric_var() - plain.aleatoric_var(), column**2, rtol=1e-4)
    elif bound.target.classes:
        assert np.allclose(given.probs()[..., -1].logit() - plain.probs()[..., -1].logit(), column)
    elif "Binomial" in name and "Negative" not in name:
        assert np.allclose((given.mean() / 30).logit() - (plain.mean() / 30).logit(), column)
    elif "mean" in case.lacks:
        moved = given.parameters()["quantile"] - plain.parameters()["quantile"]
        assert np.allclose(moved, column[..., None])
    elif bound.head.scaling == "affine":
        assert np.allclose(given.mean() - plain.mean(), column)
    else:
        assert np.allclose(given.mean() / plain.mean(), column.exp())
    bind(case.head, case.y, **{argument: values})


def test_an_offset_in_training_is_needed_at_prediction_and_sets_the_scale():
    offset = np.linspace(1e4, 2e4, N)
    bound = bind(heads.Gaussian(), REAL + offset, offset=offset)
    assert np.allclose([bound.target.loc, bound.target.scale], [[REAL.mean()], [REAL.std()]])
    with pytest.raises(uq.InputError, match="fitted with offset="):
        bound.encode(X)


def test_exposure_given_in_place_of_its_log_is_doubted():
    with pytest.warns(uq.UQWarning, match=r"np.log\(exposure\)"):
        bind(heads.Poisson(), COUNTS[:, 0], offset=np.linspace(1, 500, N))


@pytest.mark.parametrize(
    "name", ["Gaussian", "Heteroscedastic", "Mixture", "Evidential", "StudentT"]
)
def test_noise_stays_above_the_rounding_error(name):
    bound = bind(CASES[name].head, (REAL / 20).round() * 20)
    width = bound.head.extend(torch.zeros(1, bound.head.n_outputs)).shape[-1]
    variance = bound.component(torch.full((1, 1, width), -100.0).double(), Batch()).aleatoric_var()
    assert variance.item() * bound.target.scale[0] ** 2 >= 0.999 * 20**2 / 12


def test_multiplicative_noise_grows_with_the_mean_in_the_targets_units():
    bound = bind(heads.Gaussian(noise_sd=3.0, multiplicative=True), REAL)
    result, relative = component(bound), one_draw(bound)["relative_sd"]
    assert np.allclose(result.aleatoric_var(), 9 + (relative * result.mean()) ** 2)


def test_beta_nll_has_the_papers_gradient_up_to_its_scale():
    head = heads.Heteroscedastic(beta=0.5).bind(REAL)
    outputs, y = torch.tensor(X).requires_grad_(), torch.linspace(-1, 1, N).double()
    mean, sd = head.mean_and_sd(outputs)
    paper = (sd.detach() * (sd.log() + (y - mean) ** 2 / (2 * sd**2))).sum() / sd.detach().mean()
    found = torch.autograd.grad(training_loss(head, outputs, y), outputs)[0]
    assert torch.allclose(found, torch.autograd.grad(paper, outputs)[0])


def test_faithful_trains_the_body_as_least_squares_would():
    bound = bind(heads.Heteroscedastic(faithful=True), REAL)
    draw = {name: value[0].requires_grad_() for name, value in one_draw(bound).items()}
    likelihood = bound.trace(bound.pinned(draw), {}, bound.batch).nodes["y"]
    found = torch.autograd.grad(likelihood["fn"].log_prob(bound.batch.y).sum(), draw["0.weight"])
    errors = bound.outputs(draw, bound.batch)[:, 0] - bound.batch.y
    squares = -(errors**2).sum() / (2 * likelihood["fn"].variance.detach().mean())
    assert torch.allclose(found[0], torch.autograd.grad(squares, draw["0.weight"])[0], atol=1e-4)


@pytest.mark.parametrize("name", ["Evidential", "two-Evidential", "EvidentialCategorical"])
def test_evidential_pair_has_the_marginal_likelihood_as_its_elbo(name):
    bound = bind(EVERY[name].head, EVERY[name].y)
    head, y = bound.head, bound.batch.y
    outputs = torch.tensor(np.random.default_rng(1).normal(size=(N, head.n_outputs)))
    with torch.random.fork_rng():
        loss = pyro.infer.Trace_ELBO().loss(head.model, head.guide, outputs, y)
    assert loss == pytest.approx(-head.distribution(outputs).log_prob(y).sum().item())


def test_evidential_splits_match_their_generative_programs():
    n, raw = 200_000, torch.tensor([[0.3, 0.5, 6.0, -0.2]]).double()
    numbers, classes = heads.Evidential().bind(REAL), heads.EvidentialCategorical().bind(LABELS)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        nig = poutine.trace(numbers.model).get_trace(raw.expand(n, 4)).nodes
        probs = (
            poutine.trace(classes.model).get_trace(raw[:, [0, 1, 3]].expand(n, 3)).nodes["probs"]
        )
    first, second = numbers.component(raw, Batch()), classes.component(raw[:, [0, 1, 3]], Batch())
    for samples, exact in [
        (nig["variance"]["value"], first.aleatoric_var()),
        ((nig["mean"]["value"] - 0.3) ** 2, first.epistemic_var()),
        (torch.special.entr(probs["value"]).sum(-1), second.aleatoric_entropy()),
    ]:
        assert abs(samples.mean() - exact) < 4 * samples.std() / n**0.5
    assert "heuristic" in first.caveat and "heuristic" in second.caveat


def test_sampling_softmax_takes_the_log_of_the_mean():
    head = heads.GaussianLogits(samples=512).bind(LABELS == "cat")
    sd = np.log1p(np.exp(2.0))
    exact = stats.norm(1.5, 2**0.5 * sd).expect(lambda z: 1 / (1 + np.exp(-np.clip(z, -50, 50))))
    found = head.distribution(torch.tensor([[0.0, 1.5, 2.0, 2.0]])).probs[0, 1]
    assert found.item() == pytest.approx(exact, abs=0.01)


def test_quantiles_never_cross_and_the_loss_is_least_at_the_true_ones():
    head = heads.Quantile([0.1, 0.5, 0.9]).bind(REAL)
    wild = 30 * torch.tensor(np.random.default_rng(0).normal(size=(500, 4)))
    assert (head.distribution(wild).quantiles.diff() > 0).all()
    # Gaps of 1 are the standard Normal's quantiles.
    y, gap = torch.special.ndtri((torch.arange(4000) + 0.5) / 4000), np.log(np.e - 1)
    outputs = torch.tensor([[0.0, gap, gap, 0.0]], requires_grad=True)
    loss = training_loss(head, outputs.expand(4000, 4), y) / 4000
    assert torch.autograd.grad(loss, outputs)[0][0, :3].abs().max() < 1e-3


def test_votes_count_as_that_many_labels():
    head = heads.SoftLabels().bind(VOTES)
    outputs = torch.tensor(np.random.default_rng(0).normal(size=(N, 3)))
    votes = head.target.read(VOTES[["cat", "ant", "bee"]])
    rows, codes = np.nonzero(VOTES.to_numpy())
    each = outputs.log_softmax(-1)[rows, codes].numpy() * VOTES.to_numpy()[rows, codes]
    assert training_loss(head, outputs, votes).item() == pytest.approx(-each.sum())
    one_column = heads.SoftLabels().bind([0.2, 1.0]).target.read([0.2, 1.0])
    assert np.allclose(one_column, [[0.8, 0.2], [0.0, 1.0]])


@pytest.mark.parametrize(
    ("head", "name", "axes"),
    [
        (heads.Mixture(2), "component_mean", ("output", "component")),
        (heads.Mixture(2), "component_weight", ("component",)),
        (heads.MultivariateGaussian(), "correlation", ("output", "other_output")),
        (heads.Quantile([0.1, 0.9]), "quantile", ("output", "level")),
    ],
)
def test_a_parameters_own_axis_is_named_even_when_as_long_as_the_outputs(head, name, axes):
    draws = uq.prior_predictive(uq.BNN(head=head, hidden=[3]), X, y=PAIR, draws=3, seed=0).draws
    assert draws[name].dims == ("draw", "row", *axes)


def test_multivariate_density_is_scipys():
    bound = bind(heads.MultivariateGaussian(), PAIR)
    result = component(bound, y_sd=np.tile([20.0, 0.01], (N, 1)))
    mean, sd, correlation = (v[0, 3].numpy() for v in result.parameters().values())
    exact = stats.multivariate_normal(mean, correlation * np.outer(sd, sd)).logpdf(PAIR.iloc[3])
    assert result.log_prob(bound.target.read(PAIR))[0, 3].item() == pytest.approx(exact)


def test_proportions_take_rounded_rows_and_named_zeros():
    y = np.r_[[[0.33, 0.33, 0.33], [0.0, 0.4, 0.6]], SHARES[2:]]
    bound = bind(heads.Proportions(zeros=1e-3), y)
    assert component(bound).log_prob(torch.tensor(y)).isfinite().all()
    assert (component(bound).log_prob(torch.tensor(y) / 2) == -torch.inf).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_stirlings_series_gives_scipys_densities(dtype):
    k = torch.tensor([0.05, 0.7, 2.5, 40.0, 1000.0], dtype=dtype)
    y = torch.tensor([0.01, 3.0, 0.5, 1.2, 0.98], dtype=dtype)
    gamma, student = families.Gamma(k, k), families.StudentT(k, 0 * k, 0 * k + 0.3)
    k, values = k.double().numpy(), y.double().numpy()
    assert np.allclose(gamma.log_prob(y), stats.gamma.logpdf(values, k, scale=1 / k), atol=3e-5)
    assert np.allclose(student.log_prob(y), stats.t.logpdf(values, k, scale=0.3), atol=3e-5)
    counts, logits = np.array([0, 7, 1, 300, 20]), np.array([3.0, 1.0, -2.0, 2.0, -4.0])
    fn = families.NegativeBinomial(gamma.rate, logits=torch.tensor(logits, dtype=dtype))
    exact = stats.nbinom.logpmf(counts, k, 1 / (1 + np.exp(logits)))
    assert np.allclose(fn.log_prob(torch.tensor(counts, dtype=dtype)), exact, atol=5e-4)


@pytest.mark.parametrize("parent", [heads.Gaussian, heads.Heteroscedastic])
def test_a_subclass_that_overrides_distribution_is_obeyed(parent):
    class Fixed(parent):
        def distribution(self, outputs):
            return dist.Laplace(0 * outputs[..., 0], 1.0)

    bound = bind(Fixed(), REAL)
    assert isinstance(bound.example_trace.nodes["y"]["fn"], dist.Laplace)
    assert np.allclose(component(bound).aleatoric_var(), 2 * REAL.var())
    with pytest.raises(uq.UnsupportedError, match="y_sd= needs a Normal"):
        component(bound, y_sd=1.0)


def test_a_penalised_head_has_a_prior_predictive_with_no_y():
    model = uq.BNN(head=heads.Penalized(heads.Categorical(["a", "b"])), hidden=[3])
    assert uq.prior_predictive(model, X, draws=3, seed=0).classes == ("a", "b")


def test_ordinal_probabilities_are_pyros_ordered_logistic():
    bound = bind(heads.Ordinal(), np.digitize(REAL, [250, 290, 330, 360]))
    nodes = bound.example_trace.nodes
    draw = {name: nodes[name]["value"] for name in bound.sites}
    f = bound.outputs(draw, bound.example)[:, 0]
    exact = dist.OrderedLogistic(f, nodes["cutpoints"]["value"])
    assert torch.allclose(nodes["y"]["fn"].probs, exact.probs, atol=1e-6)
    with pytest.raises(uq.InputError, match="no order"):
        bind(heads.Ordinal(), LABELS)


def test_each_row_has_its_own_trials():
    trials = COUNTS.sum(1)
    bound = bind(heads.Binomial(), COUNTS[:, 0], trials=trials)
    p, given = component(bound, trials=1).mean(), component(bound, trials=trials)
    exact = stats.binom.logpmf(COUNTS[:, 0], trials, p)
    assert np.allclose(given.log_prob(bound.observed), exact)
    with pytest.raises(uq.InputError, match="fitted with trials="):
        bound.encode(X)
    with pytest.raises(uq.InputError, match="more successes than its 3 trial"):
        bind(heads.Binomial(), COUNTS[:, 0], trials=3)


@pytest.mark.parametrize("name", ["LogNormal", "Gamma", "Poisson"])
def test_a_nets_wild_draw_stays_on_the_datas_scale_and_still_moves(name):
    case = CASES[name]
    bound = bind(case.head, case.y)
    outputs = torch.tensor([[[6.0], [12.0]]]).double().expand(-1, -1, bound.head.n_outputs)
    result, unit = bound.component(outputs, Batch()), bound.target.scale[0]
    assert result.mean()[0, 1] / result.mean()[0, 0] > 1.3
    assert result.aleatoric_var()[0, 0].sqrt() * unit < 100 * case.y.max()


def test_a_linear_rate_keeps_its_spread_far_out_and_warns_at_its_cap():
    bound = uq.BNN(head=heads.Poisson(), hidden=()).bind(X, COUNTS[:, 0])
    with torch.no_grad():
        means = bound.component(torch.tensor([[[95.0], [100.0]]]).double(), Batch()).mean()
        assert (means[0, 1] / means[0, 0]).item() == pytest.approx(np.exp(5))
        with pytest.warns(uq.UQWarning, match="cut off"):
            bound.component(torch.tensor([[[900.0]]]).double(), Batch())
