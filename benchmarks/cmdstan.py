"""Build and run the programs of benchmarks/stan with CmdStan, counting CPU seconds.

CmdStan is found by $CMDSTAN, which conda-forge's package sets, or by its `cmdstan_model` on PATH.
"""

import json
import os
import resource
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd

PROGRAMS = Path(__file__).parent / "stan"


def cpu_seconds():
    """Of this process, all its threads, and the child processes that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def home():
    if folder := os.environ.get("CMDSTAN"):
        return Path(folder)
    if script := shutil.which("cmdstan_model"):
        return Path(script).parent / "cmdstan"
    raise SystemExit("No CmdStan: `micromamba install -c conda-forge cmdstan`, or set CMDSTAN.")


def build(name, folder):
    """The CPU seconds that the build took. One of the same program in `folder` is used again."""
    source, record = (PROGRAMS / f"{name}.stan").read_text(), Path(folder, f"{name}.build.json")
    if not record.exists() or json.loads(record.read_text())["source"] != source:
        Path(folder, f"{name}.stan").write_text(source)
        started = cpu_seconds()
        # conda-forge's libraries link only with the compiler that comes with them.
        own = [f"CXX={path}" for path in home().parent.glob("*-conda-*-c++")]
        command = ["make", "-s", *own, Path(folder, name).resolve()]
        subprocess.run(command, cwd=home(), check=True, stdout=subprocess.DEVNULL)
        record.write_text(json.dumps({"source": source, "seconds": cpu_seconds() - started}))
    return json.loads(record.read_text())["seconds"]


def sample(name, folder, data, init, seed):
    """Four chains at Stan's defaults: the draws by site, and the CPU seconds up to its files."""
    program, files = Path(folder, name), [Path(folder, f"chain{i}.csv") for i in range(4)]
    program.with_suffix(".json").write_text(json.dumps(data))
    program.with_suffix(".init.json").write_text(json.dumps(init or {}))
    started = cpu_seconds()
    for i, file in enumerate(files, 1):
        arguments = f"sample id={i} random seed={seed} data".split()
        arguments += [f"file={program}.json", f"init={program}.init.json", "output", f"file={file}"]
        subprocess.run([program, *arguments], check=True, capture_output=True)
    seconds = cpu_seconds() - started
    chains = [pd.read_csv(file, comment="#") for file in files]
    sites = chains[0].columns.groupby(chains[0].columns.str.partition(".").get_level_values(0))
    draws = {
        site: np.stack([c[columns].squeeze() for c in chains]) for site, columns in sites.items()
    }
    return draws, seconds
