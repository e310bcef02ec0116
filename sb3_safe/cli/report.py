"""The ``report`` command: says whether a run was healthy, what went wrong first, and what to try."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from sb3_safe.checkpoint.store import is_checkpoint
from sb3_safe.cli.assessment import TRAINING_FAILURES, Assessment, assess_run
from sb3_safe.cli.plots import plot_run
from sb3_safe.cli.progress import EVALUATION_RETURN, EVALUATION_SUCCESS_RATE, RETURN, SUCCESS_RATE
from sb3_safe.cli.runs import Run, find_runs, find_saved_models, load_run
from sb3_safe.cli.sweep import report_sweep
from sb3_safe.cli.text_tables import format_number, format_table
from sb3_safe.diagnostics.saved_models import describe_fallback

_SUMMARY_KEYS = {
    RETURN: "Mean return",
    SUCCESS_RATE: "Success rate",
    EVALUATION_RETURN: "Evaluation return",
    EVALUATION_SUCCESS_RATE: "Evaluation success rate",
}


def report_runs(paths: Sequence[Path], plot_path: Path | None) -> int:
    """Print the report of one run or of a sweep, and save its plot.

    :param paths: Each is a run, or a directory of runs
    :param plot_path: By default ``report.png`` in the run's or sweep's directory
    :return: 0 if nothing went wrong, 1 if something did, and 2 if a run of a sweep cannot be read
    """
    # A run may be given twice, such as by its own name and by its parent's.
    all_files = list({files.path.resolve(): files for path in paths for files in find_runs(path)}.values())
    if len(all_files) > 1:
        exit_status, figure = report_sweep(all_files)
        directory = paths[0] if len(paths) == 1 else Path()
    else:
        run = load_run(all_files[0])
        assessment = assess_run(run)
        print("\n".join(_iterate_report_lines(run, assessment)))
        exit_status, figure = int(bool(assessment.findings)), plot_run(run, assessment)
        directory = _get_directory(run.files.path)
    output_path = plot_path or directory / "report.png"
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output_path, dpi=90)
    except OSError as error:
        if plot_path is not None:
            raise
        print(f"The plot was not saved: {error}. Choose another location with --plot FILE.", file=sys.stderr)
    else:
        print(f"Plot: {output_path}")
    return exit_status


def _get_directory(path: Path) -> Path:
    """Return the directory of a run. Nothing may be added to a single checkpoint."""
    return path.parent if path.is_file() or is_checkpoint(path) else path


def _iterate_report_lines(run: Run, assessment: Assessment) -> Iterator[str]:
    progress = run.progress
    yield _describe_verdict(assessment, progress.values.index[-1])
    for index, finding in enumerate(assessment.findings):
        yield f"{'Then' if index else 'First'}, by timestep {finding.timestep:,}: {finding.message}"
    if fallback := _describe_fallback(run, assessment):
        yield fallback
    yield ""
    rows = [("", "first", "best", "at timestep", "last")]
    for key, label in _SUMMARY_KEYS.items():
        if len(series := progress.get_series(key)):
            first, best, last = map(format_number, (series.iloc[0], series.max(), series.iloc[-1]))
            rows.append((label, first, best, f"{series.idxmax():,}", last))
    if len(rows) > 1:
        yield from (format_table(rows), "")
    if progress.get_series(RETURN).empty:
        yield "The log holds no training return: no episode has ended, or the env has no Monitor."
    yield from _iterate_check_lines(assessment)
    yield f"Read: {', '.join(run.source_descriptions)}."
    yield from (f"Not read: {error}" for error in run.source_errors)
    for timestep in progress.rewinds:
        yield f"The run went back to timestep {timestep:,}. Its earlier rows for later timesteps are omitted."
    if progress.restart_count:
        yield f"The log has {progress.restart_count + 1} calls of learn that start at 0. Their timesteps are summed."
    if run.saved:
        if run.saved.health.recent:
            yield f"The last fault: {run.saved.health.recent[-1].description}"
        yield run.saved.status


def _describe_verdict(assessment: Assessment, end_timestep: int) -> str:
    if assessment.findings:
        kinds = dict.fromkeys(finding.kind for finding in assessment.findings)
        return f"Not healthy: {', '.join(kinds)}. The log reaches timestep {end_timestep:,}."
    if assessment.has_improved:
        return f"Healthy: the return has risen, and no check has failed up to timestep {end_timestep:,}."
    reason = "the return has not risen by more than its noise"
    if assessment.has_improved is None:
        reason = "the log cannot show whether the agent learns"
    return f"No failure found up to timestep {end_timestep:,}, but {reason}."


def _describe_fallback(run: Run, assessment: Assessment) -> str:
    onsets = [finding.timestep for finding in assessment.findings if finding.kind in TRAINING_FAILURES]
    # After a reset of the counter, the timestep of a saved model is ambiguous.
    if not onsets or run.progress.restart_count:
        return ""
    fallback = describe_fallback(find_saved_models(run.files), assessment.curve, min(onsets))
    return fallback or f"No checkpoint or best model from before timestep {min(onsets):,} was found beside the log."


def _iterate_check_lines(assessment: Assessment) -> Iterator[str]:
    names_by_reason: dict[str | None, list[str]] = defaultdict(list)
    for name, reason in assessment.checks.items():
        names_by_reason[reason].append(name)
    yield f"Checked: {', '.join(names_by_reason.pop(None))}."
    for reason, names in names_by_reason.items():
        yield f"Not checked: {', '.join(names)} ({reason})."
