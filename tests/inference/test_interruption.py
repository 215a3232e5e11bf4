"""Ctrl-C keeps the draws so far, and chains work from a script with no main guard."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import pyrouq as uq
from pyrouq.core.progress import Progress
from tests.oracles import line_posterior
from tests.program.test_posteriors import line, line_data


def interrupt_after(steps, monkeypatch):
    """Send a real SIGINT when the sampler's progress bar passes this count."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is not signal.default_int_handler:  # As in a job started in the background.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def bar(self, label, total):
        done = 0

        def update(n=1):
            nonlocal done
            done += n
            if label != "MAP" and done - n < steps <= done:
                signal.raise_signal(signal.SIGINT)

        yield SimpleNamespace(update=update)

    monkeypatch.setattr(Progress, "bar", bar)


@pytest.mark.parametrize(
    ("method", "steps"),
    [
        (uq.NUTS(draws=10**5, warmup=100), 500),
        (uq.NUTS(draws=10**5, warmup=100, backend="pyro"), 250),
        (uq.MCLMC(draws=10**5, warmup=2000), 8000),
        (uq.SGHMC(draws=1000, steps=40_000), 20_000),
    ],
)
def test_ctrl_c_keeps_the_draws_so_far(method, steps, monkeypatch):
    interrupt_after(steps, monkeypatch)
    x, y = line_data()
    with pytest.warns(uq.UQWarning, match="interrupted"):
        fit = uq.fit(line, x, y, method=method, seed=0)
    slope, (mean, sd) = fit.posterior["slope"], line_posterior(x, y)
    assert 100 < slope.sizes["draw"] < method.draws
    assert abs(slope.mean() - mean) < sd / 2
    assert fit.info["interrupted"]
    assert not fit.diagnose().ok


def test_ctrl_c_in_warm_up_stops_as_usual(monkeypatch):
    interrupt_after(10, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        uq.fit(line, *line_data(), method=uq.NUTS(warmup=10**6), seed=0)


@pytest.mark.slow
def test_several_chains_of_a_lambda_in_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import pyro, pyro.distributions as dist, pyrouq as uq\n"
        "fit = uq.fit(lambda: pyro.sample('a', dist.Normal(0.0, 1.0)), seed=0)\n"
        "print(dict(fit.posterior.sizes))\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{'chain': 4, 'draw': 1000}\n", "")
