from tests.cli.report_helpers import run_report

__all__ = ["run_report"]
