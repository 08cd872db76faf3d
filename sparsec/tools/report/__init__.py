"""Results as files: one self-contained HTML page, or CSV. Text from a model stays text in both."""

from sparsec.tools.report.page import write_page
from sparsec.tools.report.spreadsheet import write_csv

__all__ = ["write_csv", "write_page"]
