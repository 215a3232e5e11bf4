"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import NoReturn

from pyrouq import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="pyrouq", description="Predictions with checked uncertainty, from a table.")
    top.add_argument("--version", action="version", version=f"pyrouq {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )

    fit = command("fit", "fit a model to a table, and report on held-out rows")
    add = fit.add_argument
    add("table", metavar="TABLE", help="CSV, TSV, xlsx or Parquet; - for standard input")
    add("--target", metavar="COLUMN", required=True, action="append", help="may be repeated")
    add("--out", metavar="DIR", required=True, type=Path, help="gets fit.nc and report.html")
    add(
        "--method", default="auto", help="nuts, mclmc, svi, flow, laplace, map, ... (default: auto)"
    )
    add(
        "--model",
        metavar="NAME_OR_FILE",
        default="bnn",
        help="bnn (the default), linear, gp, stacked-gp, or a .py file that defines `model`",
    )
    add(
        "--head",
        metavar="NAME",
        help="a packaged model's likelihood: poisson, gamma, ... (default: chosen)",
    )
    add("--seed", metavar="N", type=int, default=0, help="(default: 0)")
    add("--drop", metavar="COLUMN", action="append", default=[], help="leave this column out")
    add("--categorical", metavar="COLUMN", action="append", default=[], help="read it as labels")
    add("--weights", metavar="COLUMN", help="how many times each row counts")
    add("--offset", metavar="COLUMN", help="a known term; for counts, the log of the exposure")
    add("--y-sd", metavar="COLUMN", help="the target's known measurement error")
    add("--censored", metavar="COLUMN", help="0 if exact; 1 if the truth is above, -1 if below")
    add("--trials", metavar="COLUMN", help="how many trials the target's successes are out of")
    add("--groups", metavar="COLUMN", action="append", default=[], help="such as school or site")
    held = fit.add_mutually_exclusive_group().add_argument
    held(
        "--holdout",
        metavar="SHARE",
        type=_share,
        default=0.2,
        help="of rows, for the report (default: 0.2)",
    )
    held("--test", metavar="TABLE", help="report on this table, and hold out no rows")
    add("--refit", action="store_true", help="after the report, fit all rows and save that fit")
    _add_reading(fit)

    predict = command("predict", "write a saved fit's predictions for a table, as CSV")
    add = predict.add_argument
    add("fit", metavar="FIT", type=Path, help="a saved fit or stack, or a folder with a fit.nc")
    add("table", metavar="TABLE", help="CSV, TSV, xlsx or Parquet; - for standard input")
    add("--out", metavar="FILE", type=Path, help="(default: standard output)")
    add("--model", metavar="FILE", help="the .py file that the fit was made with, if any")
    add("--level", type=_share, default=0.9, help="of the interval (default: 0.9)")
    add("--quantiles", metavar="Q", type=_share, nargs="+", default=[], help="such as 0.025 0.975")
    add("--above", metavar="VALUE", type=float, nargs="+", default=[], help="give P(y > VALUE)")
    add("--keep", metavar="COLUMN", action="append", default=[], help="copy it to the output")
    add("--offset", metavar="COLUMN", help="(default: the fit's column, if it had one)")
    add("--y-sd", metavar="COLUMN", help="add this measurement error to the prediction")
    add("--trials", metavar="COLUMN", help="(default: the fit's column, if it had one)")
    add("--seed", metavar="N", type=int, help="(default: the fit's)")
    _add_reading(predict)

    add = command("demo", "fit two small problems by NUTS, SVI and Laplace").add_argument
    add("--out", metavar="DIR", type=Path, default=Path("pyrouq-demo"), help="gets demo.png")
    add("--seed", metavar="N", type=int, default=0, help="(default: 0)")
    return top


def _add_reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group(
        "reading the table", "By default, as in training, or found from the file."
    ).add_argument
    add("--encoding", metavar="NAME", help="such as cp1251 or shift_jis")
    add("--delimiter", metavar="CHARACTER", help="or 'tab'")
    add("--decimal", metavar="MARK", choices=[".", ","], help="a point or a comma")
    add("--dates", choices=["dmy", "mdy", "ymd"], help="the order in 01/02/03")
    add("--na", choices=["empty", "label"], help="what NA is in a column of labels")
    add("--sheet", metavar="NAME", help="of a workbook")
    add("--header", metavar="LINE", type=int, help="the line with the column names, from 1")
    add("--keep-case", action="store_true", help="labels that differ only in case are different")


def _share(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number between 0 and 1")
