"""``python -m sb3_safe``: run a script with the Safe classes, report on runs, or check and export saved models."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from sb3_safe.core.version import __version__


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sb3_safe")
    parser.add_argument("--version", action="version", version=f"sb3_safe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run unchanged code with the Safe classes in place of SB3's",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="The arguments after run are those that you would pass to python.",
    )
    run.add_argument("script", metavar="SCRIPT")
    report = commands.add_parser(
        "report",
        help="say whether runs were healthy, and compare them",
        epilog="Exit status: 0 no failure found, 1 not healthy, 2 unreadable.",
    )
    report.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a log file, a run's directory, or a directory of runs"
    )
    report.add_argument("--plot", type=Path, metavar="FILE", help="where to save the plot (default: RUN/report.png)")
    check = commands.add_parser(
        "check", help="say whether saved models are intact and finite", epilog="Exit status: 0 if all are, else 1."
    )
    check.add_argument("files", nargs="+", metavar="FILE")
    export = commands.add_parser("export", help="write a saved model's deterministic policy as an ONNX file")
    export.add_argument("model", type=Path, metavar="MODEL.zip")
    export.add_argument("output", type=Path, metavar="POLICY.onnx")
    export.add_argument(
        "--vec-normalize", type=Path, metavar="FILE", help="the file of VecNormalize.save, for a zip without statistics"
    )
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Run one command, and return its exit status. Each loads only the libraries that it needs."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments[:1] == ["run"] and arguments[1:2] not in ([], ["-h"], ["--help"]):
            from sb3_safe.cli.run import run_script

            return run_script(arguments[1:])
        args = _build_parser().parse_args(arguments)
        if args.command == "check":
            from sb3_safe.cli.check import check_files

            return check_files(args.files)
        if args.command == "export":
            from sb3_safe.cli.export import export_file

            return export_file(args.model, args.output, args.vec_normalize)
        from sb3_safe.cli.report import report_runs

        return report_runs(args.runs, args.plot)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
