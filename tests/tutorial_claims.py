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
    yield "the interval falls short", v.upper[1] < 70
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
    left, _, right = v.check.table.observed
    yield "too wide on the left, too narrow on the right", left > 0.97 and right < 0.85
    yield "the check fails", not v.check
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
    yield "the interval holds the noise", v.low < 0.1 < v.high
    gap, outside = v.sds.after / v.sds.before
    yield "doubt falls in the gap alone", gap < 0.5 < outside


def lesson_04(v):
    yield "the vague prior is extreme", v.extreme[10.0] > 0.7 and v.extreme[1.0] < 0.1
    noise = {name: fit.predict().decompose().aleatoric_var.mean() for name, fit in v.fits.items()}
    yield "the tight prior calls the wave noise", noise["sd 0.1"] > 10 * noise["learned width"]
    yield "the data ask for more width", v.fits["learned width"].posterior["tau"].median() > 0.9
    yield "the real inputs lead", set(v.relevance.argsort()[-2:]) == {0, 1}
    yield "the slope is far off", 2 - v.slope.mean() > 5 * v.slope.std()
    yield "only the check says so", v.stubborn.diagnose().ok and not v.conflict


def solution_04(v):
    yield "no curve falls", (np.diff(v.curves) >= 0).all()
    yield "the slope fits", abs(v.slope.mean() - 2) < 2.5 * v.slope.std()
    yield "the check passes", v.check.ok


def lesson_05(v):
    share, error = v.table["sd / exact sd"], v.table["error of mean, in sds"]
    samplers = ["Metropolis", "HMC", "NUTS"]
    yield (
        "the samplers are right",
        max(abs(share[samplers] - 1).max(), abs(error[samplers]).max()) < 0.15,
    )
    yield "the flow stops short of the ends", 0.6 < share["flow"] < 1
    yield "mean-field shrinks", share["mean-field"] < 0.3
    near, far = v.width["NUTS"] / v.width["mean-field"]
    yield "they agree among the data, and not beyond", abs(near - 1) < 0.1 and far > 3


def solution_05(v):
    yield "the rule errs on the high side", v.found < v.predicted < 3 * v.found
    yield "the middle step is best, and poor", max(v.ess[0.005], v.ess[10.0]) < v.ess[0.2] < 400
    yield "full-rank recovers more, and not all", 2 * v.found < v.tilted < 0.95


def lesson_06(v):
    yield "the centred fit diverges", v.bad.diagnose().table["divergences"] > 0
    yield "the non-centred fit is sound", v.good.diagnose().ok
    yield "the centred fit misses the neck", v.small_tau["centred"] < v.small_tau["non-centred"] / 2
    yield "weights do not converge", v.r_hat["0.weight"].median() > 1.3
    yield "predictions do", v.r_hat["f_mean"].median() < 1.05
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
    yield "less data fails", v.check.table.outcome["less data"] == "failed"
    yield (
        "label noise raises the epistemic part",
        v.check.table.epistemic_ratio["label noise"] > 1.5,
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
    yield "each method cuts the sure share", sure.iloc[1:].max() < sure.iloc[0] > 0.1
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
    nll = v.table.nll
    yield "one net overfits", nll["one net"] > nll["BNN"] + 0.5
    yield "the others are level", abs(nll["linear"] - nll["BNN"]) < 0.2
    yield "the BNN is sound", v.fit.diagnose().ok
    yield "the report objects", any(f.status in ("bad", "caution") for f in v.report.findings)
    yield "Na-22 is hardest", v.summary.RMSE.idxmax() == v.summary.coverage.idxmin() == "Na-22"
    yield "the split passes", v.split.ok
    yield "near the best possible", (v.summary.RMSE / v.summary["best possible"]).max() < 1.25
    yield "mostly aleatoric", v.summary["epistemic share"].max() < 0.5
    error, width, coverage = v.after.loc["hurried"] / v.after.loc["as trained"]
    yield "hurried, the error outgrows the intervals", error > 1.25 * width and coverage < 0.9


def solution_12(v):
    yield "a pure source is underestimated", v.estimate < 0.93 and v.reached < 0.5
    yield "each isotope is covered", np.abs(v.inside.mean(0) - 0.95).max() < 0.04
    yield "all four less often", v.inside.all(1).mean() < 0.92
