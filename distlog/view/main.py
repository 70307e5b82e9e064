"""Parsing the command line, and turning failures into one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from distlog.job.version import __version__
from distlog.sinks.formatting import one_line
from distlog.view.demo import demo
from distlog.view.export import export
from distlog.view.report.page import report
from distlog.view.show import show


def main(arguments: Sequence[str] | None = None) -> int:
    given = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if given.command == "demo":
            return demo(given.out, given.ranks)
        if given.command == "export":
            export(given.run, given.to, given.out)
        else:
            shared = {"follow": given.follow, "group_by": given.group_by, "keys": given.keys}
            if given.command == "show":
                show(given.runs, sort=given.sort, as_json=given.json, **shared)
            else:
                report(given.runs, given.out, given.media_mb, **shared)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as from `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, ImportError) as error:
        print(f"distlog: {one_line(str(error))}", file=sys.stderr)
        return 1
    return 0


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("distlog", description="Look at and convert distlog runs.")
    top.add_argument("--version", action="version", version=f"distlog {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations, or a flag added later could break a script that used one.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    job = command("demo", "Run a short DDP job on generated data.")
    job.add_argument(
        "--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: runs/demo"
    )
    job.add_argument("--ranks", type=int, default=2, metavar="N", help="default: 2")

    summary = command("show", "Summarise a live, finished or killed run, or compare several.")
    _add_runs(summary, keys="only these keys")
    summary.add_argument(
        "--sort",
        metavar="KEY",
        help="order the runs by a key or a config value, the best first; --sort=-KEY reverses",
    )
    summary.add_argument("--json", action="store_true", help="print JSON, for a program")

    page = command("report", "Write one HTML file that shows and compares runs, offline.")
    _add_runs(page, keys="the headline keys")
    page.add_argument(
        "--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: %(default)s"
    )
    page.add_argument(
        "--media-mb",
        type=float,
        default=15,
        metavar="MB",
        help="how much of the file media may take; default: %(default)s",
    )

    rebuild = command("export", "Rebuild a sink from a run directory.")
    rebuild.add_argument("run", type=Path, metavar="RUN", help="the run directory")
    rebuild.add_argument("--to", required=True, choices=("csv", "tensorboard", "wandb", "mlflow"))
    rebuild.add_argument(
        "--out",
        metavar="PATH",
        help="default: under RUN/export; - prints the CSV; for MLflow, a tracking URI",
    )
    return top


def _add_runs(command: argparse.ArgumentParser, keys: str) -> None:
    """What `show` and `report` have in common."""
    command.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a run directory, or a folder of them"
    )
    command.add_argument("--follow", action="store_true", help="keep up until the runs end")
    command.add_argument(
        "--keys",
        action="append",
        default=[],
        metavar="GLOB",
        help=f"{keys}, as in 'val/*'; may repeat",
    )
    command.add_argument(
        "--group-by",
        action="append",
        default=[],
        metavar="KEY",
        help="runs with equal values of this config key become a mean and a spread; may repeat",
    )
