"""A write that runs out of room raises, and leaves the earlier file whole and nothing else."""

import errno
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyrouq as uq
from pyrouq.cli import fit as command
from pyrouq.cli import main

resource = pytest.importorskip("resource")

X = np.linspace(-1, 1, 30)
Y = X + 0.1 * np.sin(99 * X)
LINEAR = uq.BNN(hidden=(), head=uq.heads.Gaussian())


@contextmanager
def room_for(size):
    """No file can grow past `size` bytes: the system fails the write, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def once(make):
    made = []

    def remembered(*args, **kwargs):
        made[:] = made or [make(*args, **kwargs)]
        return made[0]

    return remembered


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def fit():
    return uq.fit(LINEAR, X, Y, method=uq.Laplace(draws=50), seed=0, compile=False)


def test_a_save_can_be_tried_again(fit, tmp_path):
    fit.save(path := tmp_path / "fit.nc")
    before, size = contents(tmp_path), path.stat().st_size
    for room in (0, 100, 3000, size // 2, size - 100):
        with pytest.raises(OSError, match=r"/fit\.nc'"), room_for(room):
            fit.save(path)
        assert contents(tmp_path) == before
    fit.save(path)
    assert uq.load(path).predict(X).mean.equals(fit.predict(X).mean)


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """The arguments of a command that has run once. Its fit and its report are made only once."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    (tmp_path / "home").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    pd.DataFrame({"x": X, "y": Y}).to_csv("rows.csv", index=False)
    monkeypatch.setattr(command, "_fit", once(command._fit))
    monkeypatch.setattr(uq, "report", once(uq.report))
    arguments = ["fit", "rows.csv", "--target=y", "--out=out", "--model=linear", "--method=map"]
    assert main(arguments) == 0
    return arguments


def test_the_commands_keep_earlier_results(earlier, tmp_path, capsys):
    predict, out = ["predict", "out", "rows.csv", "--out=out/p.csv"], tmp_path / "out"
    assert main(predict) == 0
    sizes = {name: len(data) for name, data in contents(out).items()}
    for name in sizes:
        if name != "fit.nc":
            (out / name).write_text("earlier")
    before = contents(out)
    rooms = (0, 3000, sizes["fit.nc"] - 100, sizes["report.html"] - 100)
    for arguments, room in [*((earlier, room) for room in rooms), (predict, 0), (predict, 500)]:
        with room_for(room):
            status = main(arguments)
        assert status == 2 and contents(out) == before
        assert ".partial" not in capsys.readouterr().err


def test_a_fit_that_its_folder_cannot_hold_is_kept_elsewhere(
    earlier, tmp_path, monkeypatch, capsys
):
    before, write, full = contents(tmp_path / "out"), Path.write_bytes, {"out"}

    def write_bytes(path, data):
        if len(data) > 1 and full & set(path.relative_to(tmp_path).parts):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    def no_report(*args, **kwargs):
        raise uq.FitError("no report")

    def kept_under(folder, status):
        assert main(earlier) == status and contents(tmp_path / "out") == before
        (file,) = (tmp_path / folder).glob("*/fit.nc")
        assert f"kept as {file}." in capsys.readouterr().err
        assert uq.load(file).posterior.equals(uq.load("out/fit.nc").posterior)
        file.unlink(), file.parent.rmdir()

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    kept_under("temporary", 2)
    full.add("temporary")
    kept_under("home", 2)
    monkeypatch.setattr(uq, "report", no_report)
    kept_under("home", 1)
    full.add("home")
    assert main(earlier) == 1 and "The fit is lost" in capsys.readouterr().err
    assert not [*(tmp_path / "temporary").iterdir(), *(tmp_path / "home").iterdir()]


def test_bad_test_tables_and_folders_are_found_before_the_fit(
    earlier, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(command, "_fit", None)
    before = contents(tmp_path / "out")
    for text, cause in (("z,y\n1,2\n", "no column 'x'"), ("x,y\nlow,2\n", "'low' in line 2")):
        (tmp_path / "test.csv").write_text(text)
        assert main([*earlier, "--test=test.csv"]) == 2 and cause in capsys.readouterr().err
    (tmp_path / "other" / "report.html").mkdir(parents=True)
    assert main([*earlier, "--out=other"]) == 2 and "is a folder" in capsys.readouterr().err

    def no_report(*args, **kwargs):
        raise uq.FitError("no report")

    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(uq, "report", no_report)
    assert main(earlier) == 1 and isinstance(uq.load("out/unchecked.nc"), uq.Fit)
    assert before.items() <= contents(tmp_path / "out").items()


def test_a_fit_outlives_its_checkpoint(tmp_path):
    options = {"method": uq.SVI(steps=20, draws=10), "seed": 0, "compile": False}
    plain = uq.fit(LINEAR, X, Y, **options)
    with pytest.warns(uq.UQWarning, match="checkpoint could not be written"), room_for(100):
        found = uq.fit(LINEAR, X, Y, checkpoint=tmp_path / "progress.npz", **options)
    assert found.posterior.equals(plain.posterior) and not contents(tmp_path)
