"""Pages and tables for people to read: a run's report and a study's page."""

from .classification import write_run_report
from .spreadsheet import write_csv
from .study import write_study_page

__all__ = ["write_csv", "write_run_report", "write_study_page"]
