"""report.html: one file that works offline."""

from src.runs.report.evidence import save_exhibits
from src.runs.report.page import render

__all__ = ["render", "save_exhibits"]
