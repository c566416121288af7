"""Self-contained HTML reports of datasets and runs."""

from aac_datasets.report.api import Report, write_report

__all__ = ["Report", "write_report"]
