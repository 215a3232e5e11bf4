"""One self-contained HTML page on whether a fit can be trusted."""

from pyrouq.reporting.page import Report, report

__all__ = ["Report", "report"]
