"""What is right for each exercise, and the hints. Students: this gives the answers away.

An exercise is a function of the parts of its answer, which raises `Wrong` with a hint. It tests for
the common slips first, so that each gets a hint of its own, and it fits nothing.
"""

import numpy as np
import torch
from scipy import stats

import pyrouq as uq

from .marking import called, equal, exercise, need, numbers, prediction, site, sites


@exercise("1.1")
def total_variance(split):
    rng = np.random.default_rng(0)
    means, sds = rng.normal(5, 0.5, 400), rng.uniform(1, 5, 400)
    noise, doubt = np.mean(sds**2), means.var()
    slips = [
        ([doubt, noise], "The two parts are swapped: the noise comes first."),
        ([sds.mean() ** 2, doubt], "Square each sd first, and then average."),
        ([sds.mean(), doubt], "Average the variances, and not the sds."),
        ([sds.mean(), means.std()], "Those are sds. Only variances add up."),
        ([noise**0.5, means.std()], "Those are sds. Only variances add up."),
    ]
    hint = "One part is a mean over the draws, and the other a variance over them."
    equal(called(split, means, sds), [noise, doubt], hint, slips)


@exercise("1.2")
def twenty_dice(aleatoric, epistemic):
    aleatoric, epistemic = numbers(aleatoric), numbers(epistemic)
    need(epistemic > 1, "Divide the variance at 20 dice by that at 5, and not the reverse.")
    need(epistemic > aleatoric, "Are they swapped? Which part knows that 20 is beyond the data?")
    need(epistemic > 25, "The epistemic factor is too small. Did you divide sds, or use few rows?")
    need(1 < aleatoric < 25, "The true noise variance grows fourfold. Yours is far from that.")


@exercise("1.3")
def noisy_measurement(entropy):
    entropy = numbers(entropy)
    need(entropy < 0.6, "That is nearly a coin toss. Is x3 among the inputs, with `reveal=True`?")
    need(entropy > 0.2, "That is nearly certain. Add the error to x3, and leave the labels alone.")
    need(entropy < 0.45, "Too high. Use nats, and an error whose sd, not variance, is 0.2.")


@exercise("2.1")
def pinball_loss(pinball):
    y, q, tau = np.array([-1.0, 0.5, 4.0]), 1.0, 0.9
    right = np.maximum(tau * (y - q), (tau - 1) * (y - q))
    slips = [
        (abs(y - q) - right, "The two charges are swapped: that learns the quantile at 1 - tau."),
        (abs(y - q) * tau, "Rows below q are charged 1 - tau for each unit, and not tau."),
        (right * np.sign(y - q), "The loss is negative below q. It is never negative."),
    ]
    found, hint = called(pinball, y, q, tau), "Charge tau above q, and 1 - tau below."
    if np.shape(found) == ():  # The mean over the rows will do, and so will the sum.
        pool = np.sum if np.isclose(numbers(found), right.sum()) else np.mean
        right, slips = pool(right), [(pool(slip), why) for slip, why in slips]
    equal(found, right, hint, slips)


@exercise("2.2")
def coverage_by_third(coverage):
    left, middle, right = numbers(coverage, 3)
    need(max(left, middle, right) <= 1, "Give shares from 0 to 1.")
    need(abs(left - right) > 0.1, "These are nearly even. Is this the fit with constant noise?")
    need(left > right, "Give the left third first. Where is the noise smallest?")
    need(left > 0.95 and 0.6 < right < 0.87, "Use the 90% band, on the test rows.")


@exercise("2.3")
def outliers(gaussian, student):
    gaussian, student = numbers(gaussian), numbers(student)
    need(student < gaussian, "Are they swapped? Which loss grows faster with a large error?")
    need(student < 0.2, "That is as large as the noise. Measure from the true curve, not from y.")
    need(gaussian > 0.15, "The Gaussian should suffer more. Take the root, and spoil 20 targets.")


@exercise("3.1")
def weight_decay(decay):
    slips = [
        (100.0, "That is upside down: a wider prior should mean less decay."),
        (0.1, "The log of a Gaussian has its variance in it, and not its sd."),
        (0.005, "Both terms have a factor of one half, so it cancels."),
    ]
    hint = "Write the negative log posterior, and multiply until the squared errors stand alone."
    equal(called(decay, 0.3, 3.0), 0.01, hint, slips)
    equal(called(decay, 2.0, 0.5), 16.0, hint)


@exercise("3.2")
def unknown_noise(model):
    found = sites(model, torch.zeros(7, 1), torch.zeros(7))
    noise, y = site(found, "noise"), site(found, "y")
    derived = noise["infer"].get("_deterministic")
    need(derived or not noise["is_observed"], "`noise` is unknown, so it takes no `obs=`.")
    need(noise["value"].numel() == 1, "Each row has a noise of its own. Move it out of the plate.")
    if derived:
        runs = [sites(model, torch.zeros(7, 1), torch.zeros(7)) for _ in range(50)]
        values = [run["noise"]["value"].item() for run in runs]
        need(np.ptp(values) > 0, "`noise` is fixed. Give it a prior, so that the data can move it.")
        lowest = min(values)
    else:
        support = noise["fn"].support
        lowest = getattr(getattr(support, "base_constraint", support), "lower_bound", -1)
    need(lowest >= 0, "That prior allows a negative sd. Choose one on the positive numbers.")
    used = torch.allclose(y["fn"].stddev, noise["value"])
    need(used, "`noise` is sampled, but it is not the sd of `y`.")
    need(y["is_observed"], "The site `y` needs `obs=y`, or the data are ignored.")


@exercise("3.3")
def filling_the_gap(gap, outside):
    gap, outside = numbers(gap), numbers(outside)
    need(gap < 1.5, "Doubt grew in the gap. Divide after by before, and make the rows as before.")
    need(gap < outside, "Are they swapped? Where did the new rows go?")
    need(gap < 0.45, "It should fall further. Use the epistemic sd, without the noise.")
    need(outside > 0.5, "Rows in the gap say little of x = 3.5. Are yours between -0.5 and 0.5?")


@exercise("4.1")
def fan_in(sd_of_sum):
    slips = [
        (50.0, "Variances add, and sds do not."),
        (25.0, "That is the variance."),
        (0.05, "More inputs make the sum larger. It is the prior that divides."),
    ]
    hint = "Each of the n terms has the variance s squared."
    equal(called(sd_of_sum, 100, 0.5), 5.0, hint, slips)
    equal(called(sd_of_sum, 4, 3.0), 6.0, hint)


@exercise("4.2")
def positive_slope(model):
    runs = [sites(model, torch.tensor([-1.0, 1.0])) for _ in range(300)]
    slopes = np.array([float(site(run, "germinated")["fn"].logits.diff()) / 2 for run in runs])
    need(slopes.min() >= 0, f"In {np.mean(slopes < 0):.0%} of its draws, the dose does harm.")
    need(slopes.std() > 0, "The slope is fixed. Give it a prior, so that the data can move it.")
    need(np.mean(slopes > 2) > 0.03, "It all but rules out a slope of 2, as the lesson's did.")
    need(np.median(slopes) < 5, "Most of its curves jump from no seeds to all. Make it narrower.")


@exercise("4.3")
def battery(model):
    need(isinstance(model, uq.BNN), "Give the `uq.BNN` itself, and not its fit.")
    direction = (model.monotone or {}).get("cycles")
    need(direction, "Nothing stops the capacity from rising with 'cycles'.")
    need(direction < 0, "That makes the capacity rise with use.")
    need(model.beliefs, "Nothing says where the capacity starts.")
    belief = model.beliefs[0]
    need("cycles" in belief.x, "Name the belief's row by its column, 'cycles'.")
    equal(belief.x["cycles"], 0.0, "The belief is about a new battery, at 0 cycles.")
    equal(belief.mean, 100.0, "State the mean in the target's own units, which are percent.")
    equal(
        belief.sd, 2.0, "The sd is 2, in the target's own units.", [(4.0, "That is the variance.")]
    )


@exercise("5.1")
def mean_field_sd(share):
    slips = [(0.36, "That is the share of the variance."), (0.2**0.5, "Square the correlation.")]
    hint = "The exact sd is 1. What is the sd of mean-field?"
    equal(called(share, 0.8), 0.6, hint, slips)
    equal(called(share, -0.6), 0.8, hint)


@exercise("5.2")
def step_size(ess):
    tiny, middle, huge = numbers(ess, 3)
    need(max(tiny, middle, huge) < 1000, "Too good. Did you fix `step_size`, and give the ESS?")
    need(middle > max(tiny, huge), "Steps can be too short and too long. Check your order.")
    need(max(tiny, huge) < 60 < 2 * middle, "Give the ESS, with the default 4,000 draws each time.")


@exercise("5.3")
def better_data(share):
    share = numbers(share)
    need(share > 0.5, "That is as poor as mean-field. Fit NUTS again too, to the new rows.")
    need(share > 0.85, "That is the lesson's figure. Are both fits to the new rows?")
    need(share < 1.15, "Divide the guide's sd by that of NUTS, with both fitted to the new rows.")


@exercise("6.1")
def effective_draws(ess):
    slips = [(60, "The error falls with the root of the ESS."), (400, "400 gives 0.05 of an sd.")]
    equal(ess, 3600, "Solve sd / sqrt(ESS) = 0.05.", slips)


@exercise("6.2")
def two_signs(a, square, one_chain):
    a, square, one_chain = numbers(a), numbers(square), numbers(one_chain)
    need(square < 1.05, "The chains should agree about the square. Are the first two swapped?")
    need(a > 1.1, "All your chains found the same sign. Run more of them.")
    need(one_chain < 1.05, "Take both halves from the same chain.")


@exercise("6.3")
def neals_funnel(model):
    runs = [sites(model) for _ in range(400)]
    latent = [name for name, one in runs[0].items() if not one["is_observed"]]
    for name in latent:
        densities = [run[name]["fn"].log_prob(runs[0][name]["value"]) for run in runs]
        steady = all(torch.equal(density, densities[0]) for density in densities)
        need(steady, f"The scale of {name!r} still depends on another site: that is the funnel.")
    need("w" in runs[0], "Keep a site named 'w', with `pyro.deterministic`.")
    v, w = (np.array([float(site(run, name)["value"]) for run in runs]) for name in "vw")
    need(2.5 < v.std() < 3.5, "`v` should still have an sd of 3.")
    need(0.4 < np.mean(w > 0) < 0.6, "`w` should still be centred on 0.")
    power, level = np.polyfit(v, np.log(abs(w) + 1e-30), 1)
    need(power > 0.2, "`w` no longer spreads out with `v`, so this is another model.")
    need(abs(power - 0.5) < 0.1 and abs(level + 0.635) < 0.3, "The sd of `w` must be exp(v / 2).")


@exercise("7.1")
def mutual_information(information):
    probs = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4], [0.8, 0.1, 0.1]])
    total, noise = stats.entropy(probs.mean(0)), stats.entropy(probs, axis=1).mean()
    slips = [
        (total, "That is the total entropy. Take the aleatoric part from it."),
        (noise, "That is the aleatoric part, the mean of the draws' entropies."),
        (noise - total, "The sign is wrong: it is never negative."),
        ((total - noise) / np.log(2), "That is in bits. Use the natural logarithm."),
    ]
    hint = "Average over the draws, on axis 0, and sum over the classes, on axis 1."
    equal(called(information, probs), total - noise, hint, slips)


@exercise("7.2")
def handing_over(pred, kept):
    kept = numbers(kept, -1)
    need(np.isin(kept, (0, 1)).all(), "Give True or False for each image, and not positions.")
    kept, doubt = kept > 0, prediction(pred, len(kept)).entropy().values
    need(abs(kept.mean() - 0.9) < 0.01, f"You keep {kept.mean():.0%}. Hand over a tenth.")
    need(doubt[kept].mean() < doubt[~kept].mean(), "You handed over the surest images.")
    worst = doubt[~kept] > np.quantile(doubt, 0.75)
    need(worst.mean() > 0.9, "Many that you hand over are not in doubt. Rank them by entropy.")


@exercise("7.3")
def one_net(epistemic, auroc):
    need(numbers(epistemic) < 1e-5, "Can one net disagree with itself? Is this the MAP fit?")
    auroc = numbers(auroc)
    need(auroc > 0.4, "Worse than chance: give the known images first, and then the unknown.")
    need(0.7 < auroc <= 1, "That is near chance. Rank the images with `by='total'`.")


@exercise("8.1")
def evidential_share(share):
    slips = [
        (0.25, "That is epistemic over aleatoric. Divide by their sum."),
        (0.8, "That is the aleatoric share."),
    ]
    hint = "Divide the epistemic part by the sum of both. Alpha and beta cancel."
    equal(called(share, 4.0), 0.2, hint, slips)
    equal(called(share, 0.25), 0.8, hint)


@exercise("8.2")
def evidence_penalty(shares):
    shares = numbers(shares, 3)
    need(((shares > 0) & (shares <= 1)).all(), "A share is of the total variance, so at most 1.")
    need(np.ptp(shares) > 0.02, "They hardly differ. Does each fit get its own `regularizer=`?")
    need(shares[2] > shares[0], "They fall. Is that the aleatoric share, or the reverse order?")


@exercise("8.3")
def label_noise(aleatoric, epistemic):
    aleatoric, epistemic = numbers(aleatoric), numbers(epistemic)
    need(aleatoric > 1.2, "Noisier labels must raise the aleatoric part. Read the line on labels.")
    need(epistemic > 1.5, "A BNN might give that. Is the head evidential, and the method MAP?")


@exercise("9.1")
def doubled_targets(mean, variance):
    equal(mean, 2.0, "The formula for the mean is linear in y.")
    slips = [(4.0, "That would hold if the kernel were scaled too, but it is fixed.")]
    equal(variance, 1.0, "Look for y in the formula for the variance.", slips)


@exercise("9.2")
def seasonal_forecast(pred):
    year = np.arange(80, 104) / 8
    error = prediction(pred, 24).mean.values - 0.3 * year - np.sin(2 * np.pi * year)
    cycle = 2 * np.mean(error * np.sin(2 * np.pi * year))
    need(abs(cycle) < 0.4, "The forecast misses the cycle. Add a periodic kernel, of period 1.")
    need(abs(error.mean()) < 0.3, "The forecast misses the trend. Which kernel keeps on rising?")
    need(np.sqrt(np.mean(error**2)) < 0.25, "Close. Add the kernels, and do not multiply them.")


@exercise("9.3")
def lowest_point(runs):
    runs = numbers(runs, -1)
    need(len(runs) <= 10, f"That is {len(runs)} runs. You have the first four, and six more.")
    values = np.sin(3 * runs) + runs**2 - 0.7 * runs
    need(values.min() < -0.485, "No run is at the minimum. Refit after each batch, and use 'ei'.")


@exercise("10.1")
def last_layer(variance):
    features, covariance = np.array([1.0, 2.0]), np.array([[2.0, 0.5], [0.5, 3.0]])
    slips = [(4.0, "That is the sd."), (14.0, "The weights are correlated: use the whole matrix.")]
    hint = "The logit is a weighted sum of Gaussians, so its variance is a quadratic form."
    equal(called(variance, features, covariance), 16.0, hint, slips)


@exercise("10.2")
def dropout_rate(entropies):
    low, middle, high = numbers(entropies, 3)
    need(high > 1.2 * low, "They do not rise. Give each fit its own rate, with the lowest first.")
    need(low < middle < high and high > 8 * low, "Is that the total? Take the epistemic part.")


@exercise("10.3")
def rotations(accuracies):
    slight, some, any_way = numbers(accuracies, 3)
    need(0.85 < slight <= 1, "Five degrees should do no harm. Put it first, as a share of 1.")
    need(any_way < min(some, slight - 0.1), "Upside down should hurt. Score the augmented one.")


@exercise("11.1")
def fewest_rows(fewest):
    slips = [(4, "One too many: the new row itself takes one of the n + 1 ranks.")]
    hint = "The rank ceil(level * (n + 1)) must be at most n."
    equal(called(fewest, 0.75), 3, hint, slips, within=1e-6)
    rounding = "In floating point 0.9 / 0.1 is a hair over 9. Round it before the ceiling."
    equal(called(fewest, 0.9), 9, hint, [(10, rounding)], within=1e-6)
    equal(called(fewest, 0.7), 3, "Round up, to a whole number of rows.", within=1e-6)


@exercise("11.2")
def conformal_bound(bound):
    scores = np.random.default_rng(0).permutation(np.arange(1.0, 21.0))
    slips = [
        (18.1, "That is the plain quantile, which covers too little. Count n + 1 ranks."),
        (18.0, "One rank too low. Count n + 1 ranks, and round up."),
        (20.0, "One rank too high: Python counts from 0."),
        (scores[18], "Sort the scores first."),
    ]
    hint = "Take the ceil(level * (n + 1))-th smallest score."
    equal(called(bound, scores.copy(), 0.9), 19.0, hint, slips, within=1e-6)
    equal(called(bound, 2 * scores, 0.5), 22.0, hint, within=1e-6)
    whole = [(16.0, "One rank too high where level * (n + 1) is a whole number. Use its ceiling.")]
    equal(called(bound, scores[scores < 20], 0.75), 15.0, hint, whole, within=1e-6)


@exercise("11.3")
def coverage_in_groups(lower, upper):
    test = uq.datasets.changing_noise(4000, seed=1)
    lower, upper, noisy = numbers(lower, 4000), numbers(upper, 4000), test.x[:, 0] > 1
    need((lower <= upper).all(), "Some lower bounds are above the upper ones.")
    inside = (lower <= test.y) & (test.y <= upper)
    there, elsewhere = inside[noisy].mean(), inside[~noisy].mean()
    need(there > 0.83, f"Where x > 1 they hold {there:.0%}. Calibrate that group by itself.")
    need(0.85 < elsewhere < 0.95, f"Elsewhere they hold {elsewhere:.0%}, and should hold 90%.")


@exercise("12.1")
def rate_ratio(percent):
    slips = [
        (-50.0, "A coefficient on the log scale is not a percentage. Take its exp first."),
        (100 * np.exp(-0.5), "That is the ratio of the two rates. Give the change."),
        (np.expm1(-0.5), "Give it in percent."),
    ]
    hint = "The coefficient adds to the log of the mean, so it multiplies the mean."
    equal(called(percent, -0.5), 100 * np.expm1(-0.5), hint, slips)


@exercise("12.2")
def ten_visits(pred, chance):
    pred = prediction(pred, 1)
    under_10, up_to_10 = pred.cdf(9).item(), pred.cdf(10).item()
    slips = [
        (1 - up_to_10, "That is more than 10. For a count, 10 or more is more than 9."),
        (under_10, "That is the chance of under 10."),
        (up_to_10, "That is the chance of at most 10."),
        (stats.poisson.sf(9, pred.mean.item()), "That is a Poisson's tail, which is too light."),
    ]
    equal(chance, 1 - under_10, "Use the whole predictive distribution: `pred.cdf`.", slips, 0.03)


@exercise("12.3")
def causes(columns):
    need(isinstance(columns, list | tuple | set), "Give a list of the columns' names.")
    others = {
        "age": "Nobody was assigned an age: older people differ in much that we did not record.",
        "sex": "Sex was recorded, and not assigned.",
        "health": "Health was not assigned, and whatever made it poor may also bring visits.",
        "diseases": "Those who see doctors also learn of more diseases, so it may run either way.",
        "income": "Income goes with schooling, work and much else that is not in the table.",
        "site": "People were not sent to a site at random.",
    }
    for column in columns:
        need(column == "plan", others.get(column, f"There is no input named {column!r}."))
    need(columns, "One column was assigned by lot.")


@exercise("13.1")
def partial_pooling(weight):
    slips = [
        (1 / 10, "That is the weight of the population's mean."),
        (18 / 19, "Weigh by variances, and not by sds."),
        (3 / 4, "Weigh by variances, and not by sds."),
        (1 / 5, "The mean of n rows has the variance noise squared over n."),
    ]
    hint = "Weigh each source by its precision, which is one over its variance."
    equal(called(weight, 36, 0.5, 1.0), 0.9, hint, slips)
    equal(called(weight, 1, 1.0, 3.0), 0.1, hint)


@exercise("13.2")
def varying_slopes(model):
    # Many farms, of three fields each. One run's slopes then show their population.
    n = 200
    nitrogen, farm = torch.tensor([0.0, 1.0, 0.0]).repeat(n), torch.arange(n).repeat_interleave(3)
    x = {"nitrogen": nitrogen, "farm": farm, "n_farm": n}
    runs = [sites(model, x, torch.zeros(3 * n)) for _ in range(100)]
    sizes = [one["value"].numel() for one in runs[0].values() if not one["is_observed"]]
    need(3 * n not in sizes, "Each field has a latent of its own. Sample it in the farms' plate.")
    means = np.stack([numbers(site(run, "crop")["fn"].mean, 3 * n) for run in runs])
    slopes = means[:, 1::3] - means[:, ::3]
    centre, spread = slopes.mean(1), slopes.std(1)
    need(np.median(spread) > 1e-4, "All farms still have the same slope.")
    hint = "The slopes are not pooled. Their mean and their sd each need a prior."
    need(spread.std() > 0.1 * spread.mean(), hint)
    need(np.median(abs(centre - np.median(centre)) / (spread + 1e-9)) > 2 / n**0.5, hint)


@exercise("13.3")
def running_dry(paths, chance):
    paths = numbers(paths, -1, 24)
    need(len(paths) >= 500, "Draw 500 paths or more, or chance will decide the answer.")
    linked = np.corrcoef(paths[:, -2:].T)[0, 1] > 0.4
    need(linked, "The months of your paths are unrelated. Sample the wandering level's forecast.")
    low = paths < 18
    slips = [
        (low.mean(0).max(), "That is the worst single month. A path may dip in any of them."),
        (low[:, -1].mean(), "That is the last month alone. A path may dip and recover."),
        (low.mean(), "That is the share of dry months. Count the paths that have any."),
        (1 - (1 - low.mean(0)).prod(), "The months are not independent. Count whole paths."),
    ]
    equal(chance, low.any(1).mean(), "Count the paths that are ever under 18.", slips, 1e-3)
