"""How far NUTS and the unadjusted samplers are from the six reference posteriors.

python -m benchmarks.bias
"""

import warnings

import pandas as pd

import pyrouq as uq
from benchmarks import references
from benchmarks.uci_data import data_folder


def main():
    rows = {}
    for name in references.QUICK:
        model, x, y, reference = references.load(name, data_folder())
        for method in ("nuts", "mclmc"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                fit = uq.fit(model, x, y, method=method, seed=0)
            found = references.compare(fit.posterior, reference)
            rows[name, method] = {
                "worst mean, in sds": found["error_in_sds"].abs().max(),
                "in standard errors": found["error_in_mcse"].abs().max(),
                "worst sd, %": 100 * (found["sd_ratio"] - 1).abs().max(),
                "least ESS": found["ess_bulk"].min(),
                "R-hat": found["r_hat"].max(),
                "gradients": fit.info["gradient_evaluations"],
                "problems": len(fit.diagnose().problems),
            }
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
