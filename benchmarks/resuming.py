"""Results that are written as they come, so that a new run does only what is missing."""

import json
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def results(path, jobs, evaluate):
    """Yields ``evaluate(*job)`` for each tuple in `jobs`, from the file where it is there."""
    path.parent.mkdir(exist_ok=True)
    path.touch()
    done = {tuple(job): result for job, result in map(json.loads, path.read_text().splitlines())}
    for job in jobs:
        if job not in done:
            done[job] = evaluate(*job)
            with path.open("a") as file:
                print(json.dumps([job, done[job]]), file=file)
        yield done[job]
