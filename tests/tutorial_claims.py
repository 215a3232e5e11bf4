"""What each lesson and solution says about its own output.

A function gets the variables that its file leaves, and yields each claim with whether it holds.
"""

import numpy as np


def lesson_01(v):
    noise, doubt, entropy = v.parts.aleatoric_var, v.parts.epistemic_var, v.entropy
    yield "the epistemic variance falls", doubt[25] > doubt[100] > doubt[400] < doubt[25] / 5
    yield "the aleatoric part nears the truth", abs(noise[400] - 16) < min(abs(noise[25] - 16), 3)
    yield "hidden, it is a coin", entropy.aleatoric_entropy["x3 hidden"] > 0.66
    yield "one column removes most of it", entropy.total_entropy["x3 measured"] < 0.2
    yield "the line books misfit as noise", v.line_sd.aleatoric_var > 0.5
    yield "the line reports little doubt", v.line_sd.epistemic_var < 0.1


def solution_01(v):
    doubt = v.parts.epistemic_var
    yield "the epistemic part grows many times", doubt["20 dice"] > 10 * doubt["5 dice"]
    yield "it holds 70, about 50", v.upper[1] > 70 and 42 < (v.lower[1] + v.upper[1]) / 2 < 58
    yield "about half a coin toss", abs(v.fitted - v.exact) < 0.07 and 0.25 < v.exact < 0.45


def lesson_02(v):
    constant, missed = v.table.loc["constant noise"], v.missed
    yield "nearly the same RMSE", v.table.rmse.max() < 1.1 * v.table.rmse.min()
    yield "both cover about 90%", v.table.coverage_90.between(0.85, 0.95).all()
    yield "the NLL tells them apart", constant["diff"] > 4 * constant.diff_se
    yield "the cloud tilts both ways", v.correlation[0] < -0.4 and v.correlation[2] > 0.4
    apart = v.inverse.x[:, 0] > 0.4
    between = {name: np.mean(abs(y[apart]) < 0.4) for name, y in v.simulated.items()}
    yield "one Gaussian fills the gap", between["one Gaussian"] > 0.25
    yield "the mixture does not", between["mixture of two"] < 0.03
    yield "the Gaussian misses above", missed["Gaussian"]["above"] > 5 * missed["Gaussian"]["below"]
    yield "quantiles miss on both sides", min(missed["quantiles"].values()) > 0.025
    yield "15 rows give too narrow a band", v.covered < 0.75


def solution_02(v):
    left, _, right = v.thirds.table.observed
    yield "too wide on the left, too narrow on the right", left > 0.97 and right < 0.85
    yield "the check fails", not v.thirds
    yield "Student-t stays much nearer", v.error["StudentT"] < v.error["Heteroscedastic"] / 2


def lesson_03(v):
    yield "NumPy gives predict()'s sd", np.allclose(v.our_sd, v.by_hand.predict(v.grid).sd, 0.01)
    ratio = (v.by_hand.predict(v.grid).sd / v.packaged.predict(v.grid).sd).values
    yield "the two models agree", np.abs(np.log(ratio)).max() < 0.3
    among, gap, outside = v.sds.posterior
    yield "nets part in the gap and outside", 2 * among < min(gap, outside)
    yield "a column target is refused", "(40, 1)" in v.refusal
    yield "MAP has only the noise", np.allclose(v.sds.MAP, 0.1)


def solution_03(v):
    yield "the noise is within about two sds", abs(v.noise.mean() - 0.1) < 2.5 * v.noise.std()
    gap, outside = v.sds.after / v.sds.before
    yield "doubt falls in the gap alone", gap < 0.5 < outside


def lesson_04(v):
    yield "the vague prior is extreme", v.extreme[10.0] > 0.7 and v.extreme[1.0] < 0.1
    free, rising, pinned = (row for _, row in v.said.iterrows())
    falls = "curves that fall"
    yield "once told, no curve falls", free[falls] > 0.1 and rising[falls] == pinned[falls] == 0
    yield "among the rows all are sure", v.said["sd at 5"].max() < 0.12
    yield "the belief removes most doubt", pinned["sd at 1"] < rising["sd at 1"] / 2
    yield "at dose 10 it stays", pinned["sd at 10"] > 3 * pinned["sd at 5"]
    shift = v.priors.table["shift"].abs().groupby(level=0).max()
    yield "only the second answer needs the prior", shift["dose: 6 - 4"] < 0.5 < 2 < shift["row 0"]
    yield "the real inputs lead", set(v.relevance.argsort()[-2:]) == {0, 1}
    yield "the slope is far off", 2 - v.slope.mean() > 5 * v.slope.std()
    yield "only the check says so", v.stubborn.diagnose().ok and not v.conflict


def solution_04(v):
    yield "no curve falls", (np.diff(v.curves) >= 0).all()
    yield "the slope fits", abs(v.slope.mean() - 2) < 2.5 * v.slope.std()
    yield "the check passes", v.conflict.ok
    mean, (lower, upper) = v.pred.mean.values, (end.values for end in v.pred.interval(0.9))
    yield "the battery starts near 100", abs(mean[0] - 100) < 2
    yield "its band widens downwards", mean[-1] - lower[-1] > upper[-1] - mean[-1]


def lesson_05(v):
    share, error = v.table["sd / exact sd"], v.table["error of mean, in sds"]
    samplers = ["Metropolis", "HMC", "NUTS", "MCLMC"]
    yield (
        "the samplers are right",
        max(abs(share[samplers] - 1).max(), abs(error[samplers]).max()) < 0.15,
    )
    yield "the flow stops short of the ends", 0.6 < share["flow"] < 1
    yield "mean-field shrinks", share["mean-field"] < 0.3
    yield "full-rank has two thirds of the sd", 0.58 < share["full-rank"] < 0.76
    yield "the weights expose mean-field", not v.table["diagnosis ok"]["mean-field"]
    yield "and so does the sampler", not v.agreement["mean-field"]
    yield "yet full-rank passes", v.fits["full-rank"].diagnose().ok
    tilted = v.agreement["full-rank"].table
    yield (
        "the sampler shows it",
        tilted.spread.between(0.6, 0.82).all() and tilted.held.max() < 0.85,
    )
    yield "uq.fit flags the net's guide", not v.nets["mean-field"].diagnose().ok
    yield "the net's guide is too sure", not v.net_check and v.net_check.table.spread.min() < 0.4
    near, far = v.width["NUTS"] / v.width["mean-field"]
    yield "they agree among the data, and not beyond", abs(near - 1) < 0.1 and far > 3


def solution_05(v):
    yield "the rule errs on the high side", v.found < v.predicted < 3 * v.found
    yield "the middle step is best, and poor", max(v.ess[0.005], v.ess[10.0]) < v.ess[0.2] < 400
    yield "with better data full-rank recovers nearly all", abs(v.tilted - 1) < 0.15


def lesson_06(v):
    yield "the centred fit diverges", v.bad.diagnose().table["divergences"] > 0
    yield "its ESS is far under 400", v.az.ess(v.bad.idata)["tau"] < 300
    tau, diverged = v.bad.posterior["tau"].values, v.bad.idata.sample_stats["diverging"].values
    yield "most divergences are at a small tau", np.median(tau[diverged]) < np.median(tau)
    yield "the non-centred fit is sound", v.good.diagnose().ok
    yield "the centred fit misses the neck", v.small_tau["centred"] < v.small_tau["non-centred"] / 2
    switching, settled = v.ages.loc["unordered"], v.ages.loc["ordered"]
    yield "the labels switch", switching.r_hat.min() > 1.3
    yield "ordered, the chains agree", v.settled.diagnose().ok
    yield "and find 8 and 13", np.allclose(settled["mean"], [8, 13], atol=0.4)
    k = {name: loo.pareto_k.values for name, loo in v.loo.items()}
    yield "the last row alone has a high k", k["Gaussian"][:-1].max() < 0.7 < k["Gaussian"][-1]
    yield "under the Student-t none has", k["Student-t"].max() < 0.7
    yield "the slope returns", abs(v.lines["Student-t"].posterior["b"].mean() - 1) < 0.2
    yield "the row tilts the Gaussian's", v.lines["Gaussian"].posterior["b"].mean() < 0.7
    yield "the Student-t ranks first", v.ranking.index[0] == "Student-t"
    share = {name: draws.std() / v.slopes["NUTS"].std() for name, draws in v.slopes.items()}
    yield "mean-field is narrow", share["mean-field"] < 0.3
    yield "and is flagged", not v.guides["mean-field"].diagnose().ok
    yield "full-rank recovers most", share["full-rank"] > 0.7
    yield "weights do not converge", v.r_hat["0.weight"].median() > 1.3
    yield "predictions do", v.r_hat["f_mean"].median() < 1.15
    line = v.table.loc["line"]
    yield "the line converges and loses", v.line.diagnose().ok and line["diff"] > 10 * line.diff_se


def solution_06(v):
    yield "only the square converges", v.r_hat["a"] > 1.3 and v.r_hat["square"] < 1.01
    yield "one chain looks fine", v.alone < 1.01


def lesson_07(v):
    yield "the aleatoric part follows the truth", v.agreement > 0.8
    doubt = v.fit.predict([[0.0, -1.5], [-8.0, -6.0], [8.0, -6.0]]).decompose().epistemic_entropy
    yield "epistemic is low between c and d, high away", 5 * doubt[0] < doubt[1:].max()
    for name, checks in {"errors": v.errors, "OOD": v.novel}.items():
        areas = [check.details["auroc"] for check in checks.values()]
        yield f"all parts detect {name}, about equally", min(areas) > 0.8 and np.ptp(areas) < 0.07
    yield "far out, it still backs a", v.far.probs.values[-1, 0] > 0.8


def solution_07(v):
    yield "most errors are removed", v.wrong[v.kept].sum() < v.wrong.sum() / 2
    yield "one net has no epistemic part", v.largest < 1e-6
    yield "its total entropy does well", v.auroc > 0.8


def lesson_08(v):
    yield "the total is calibrated", 0.85 < v.covered < 0.95
    yield "one likelihood for all splits", np.ptp(v.same["log-likelihood"]) < 1e-6
    kept = {name: v.doubt[1600][name].mean() / v.doubt[100][name].mean() for name in v.fits}
    yield "the BNN's doubt falls", kept["BNN"] < 0.5
    yield "the evidential doubt stays", kept["evidential"] > 0.7
    shape = np.corrcoef(v.doubt[1600]["evidential"], v.toy.truth(v.grid).sd)[0, 1]
    yield "and has the shape of the noise", shape > 0.9


def solution_08(v):
    yield "the share rises with the penalty", v.share[0.0] < v.share[0.01] < v.share[0.3]
    yield "less data fails", v.split.table.outcome["less data"] == "failed"
    yield (
        "label noise raises the epistemic part",
        v.split.table.epistemic_ratio["label noise"] > 1.5,
    )


def lesson_09(v):
    yield "the formula is uq.GP's", v.agree
    yield "the design cuts the error", v.rmse[-1] < v.rmse[0] / 3
    yield "the first new runs are on the right", (v.runs[4:6] > 0.1).all()
    yield "both beat the single GP", v.table.index[-1] == "one GP"
    yield "the deep kernel covers enough", v.table.coverage_90["deep kernel"] > 0.88
    sd = v.preds["deep kernel"].sd.values
    yield (
        "the deep kernel is nearly as sure outside",
        max(sd[0], sd[-1]) < 1.3 * sd[[75, 125]].mean(),
    )


def solution_09(v):
    yield "only the built kernel forecasts", v.rmse["line + cycle"] < 0.27 < v.rmse["default"] / 2
    yield "the minimum is found", v.found - v.least < 0.01


def lesson_10(v):
    sure = v.table["unseen, yet 99% sure"]
    yield "accuracy hardly moves", np.ptp(v.table.accuracy) < 0.02
    yield "nor does the AUROC", np.ptp(v.table["OOD AUROC"]) < 0.04
    yield "dropout and Laplace cut the sure share", 2 * sure.iloc[1:3].max() < sure.iloc[0] > 0.1
    yield "the ensemble cuts little", sure.iloc[3] > sure.iloc[0] / 2
    yield "all three find errors", min(v.auroc.values()) > 0.85
    yield "none becomes less sure", all(v.sure[name] >= v.usual[name] for name in v.sure)


def solution_10(v):
    yield "the rate sets the scale", v.doubt[0.6] > 10 * v.doubt[0.02]
    accuracy = v.scores.accuracy
    yield "a slight turn does no harm", accuracy[5] > accuracy[0] - 0.01
    yield "large turns do", accuracy[180] < accuracy[0] - 0.2


def lesson_11(v):
    y, checks = v.y[v.test], v.uq.checks
    yield "the raw net is too sure", not checks.coverage(v.raw, y)
    yield "recalibration mends it", checks.coverage(v.mended, y) and checks.qq(v.mended, y)
    before, after = v.classes.itertuples()
    yield "the accuracy stays", before.accuracy == after.accuracy
    yield "the ECE halves", after.ece < before.ece / 2
    yield "conformal covers", abs(v.covered - 0.9) < 0.06 and abs(v.in_set - 0.9) < 0.03
    yield "all three cover", v.table.coverage_90.min() > 0.85
    yield "the linear model wins", v.table.index[0] == "linear"


def solution_11(v):
    yield "both average 90%", all(abs(a.mean() - 0.9) < 0.015 for a in v.achieved.values())
    yield "20 rows may cover under 80%", np.mean(v.achieved[20] < 0.8) > 0.03
    yield "overall coverage holds", v.table["all"].between(0.87, 0.93).all()
    one, grouped = v.table["x > 1"]
    yield "groups mend the noisy side", one < 0.75 and grouped > 0.85


def lesson_12(v):
    nll, rmse, saved = v.table.nll, v.table.rmse, v.saved.droplevel(1)
    by_plan = v.y_train.groupby(v.x_train["plan"])
    yield "the variance is several times the mean", (by_plan.var() > 3 * by_plan.mean()).all()
    poisson = v.preds["Poisson"].sample(50, seed=0).values
    yield "the Poisson has too few zeros", np.mean(poisson == 0) < 0.6 * v.seen[0]
    yield "and too few who go often", np.mean(poisson >= 15) < 0.6 * v.seen[15]
    yield "its NLL is far worse", nll["Poisson"] > nll["negative binomial"] + 0.5
    yield "its RMSE is about the same", rmse.max() < 1.05 * rmse.min()
    yield "the net and the line are nearly level", abs(nll["net"] - nll["negative binomial"]) < 0.03
    yield "the fit meets lesson 6's standard", v.fit.diagnose().ok
    yield "paying removes one to two visits", saved["mean"].between(-2, -1).all()
    yield "of about four", 3.5 < by_plan.mean()["free"] < 4.5
    gain = v.importance.table.importance
    yield "the plan adds a few hundredths of a nat", 0.015 < gain["plan"] <= gain.max() < 0.08
    doubts = " ".join(f.message for f in v.report.findings if f.status in ("bad", "caution"))
    yield "the report finds the far tail too light", "beyond ±3" in doubts
    yield "nearly all is aleatoric", v.epistemic_share < 0.05
    yield "the Poisson converges", v.fits["Poisson"].diagnose().ok
    yield "its interval is half as wide", 0.35 < v.width["Poisson"] / v.width.iloc[1] < 0.65
    yield "only age 90 is unusual", list(v.answer.to_dataframe().unusual) == [0, 1]
    yield "2,390 adults, none over 62", len(v.x) == 2390 and v.x.age.between(18, 62).all()


def solution_12(v):
    yield "paying cuts some two fifths", -50 < v.plans["mean"]["plan[pays 95%]"] < -35
    yield "the fit meets lesson 6's standard", v.fit.diagnose().ok


def lesson_13(v):
    found = v.fit.summary().loc[["mu", "tau", "slope", "noise"]]
    yield "the truth is found", (abs(found["mean"] - [6, 0.5, 1, 0.8]) < 2 * found.sd).all()
    fits = v.fit, v.well, v.line, *v.fits.values()
    yield "all the chains meet lesson 6's standard", all(fit.diagnose().ok for fit in fits)
    pull = (v.estimates.pooled - v.estimates.alone).abs().groupby(v.sizes).mean()
    yield "small farms are pulled furthest", pull[2] > 2 * max(pull[8], pull[12])
    yield "pooling is nearer the truth", v.errors.pooled < 0.8 * v.errors.alone
    yield "one noise for all farms", np.ptp(v.parts.aleatoric_var) < 0.02
    yield "doubt grows as we know less", (np.diff(v.parts.epistemic_var) > 0.05).all()
    naive, modelled = v.slopes.itertuples()
    yield "readings as exact miss the slope", naive.upper < 0.85
    yield "the error's model holds it", modelled.lower < 0.9 and modelled.upper > 1.05
    yield "and is wider", modelled.sd > 1.25 * naive.sd
    growth = v.ahead.decompose().to_dataframe().iloc[[0, -1]].diff().iloc[1]
    yield "the growth is aleatoric", growth.aleatoric_var > 0.95 * growth.total_var > 1
    yield "the line is sure of a trend", v.line.summary().lower["slope"] > 0.005
    yield "the level keeps its promise", v.held["wandering level"].min() > 0.8
    line = v.held["line"]
    yield "the line falls further short", line[-1] < min(line[0] - 0.15, 0.65)


def solution_13(v):
    yield "two fields count for under half", v.own_weight(2, 0.5, 0.8) < 0.5
    yield "the chains meet lesson 6's standard", v.fit.diagnose().ok and v.well.diagnose().ok
    lower = v.spreads.lower
    yield "only the slopes' sd reaches near zero", lower.slope_sd < 0.1 < 0.2 < lower.level_sd
    independent = 1 - (1 - v.monthly).prod()
    yield "the chance lies between", 1.3 * v.monthly.max() < v.chance < independent / 1.5
