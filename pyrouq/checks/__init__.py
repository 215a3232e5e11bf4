"""Can this uncertainty be trusted? Scores, calibration, experiments and comparison."""

from pyrouq.checks.scores import Scores, score

__all__ = ["Scores", "score"]
