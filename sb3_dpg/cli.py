"""The `sb3-dpg` command.

Each subcommand imports its dependencies when it runs, so that `--help` and usage errors do not wait for torch.
"""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_dpg.benchmark.executors import Executor
    from sb3_dpg.benchmark.runs import Run
    from sb3_dpg.benchmark.suites import Suite

_DEFAULT_N_TUNING_SEEDS = 3


def _parse_positive_int(text: str) -> int:
    """Parse an integer >= 1. Scientific notation such as 1e6 is accepted."""
    with contextlib.suppress(ValueError):
        if float(text) >= 1 and float(text).is_integer():
            return int(float(text))
    raise argparse.ArgumentTypeError(f"must be an integer >= 1, got {text!r}")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `run` and `tune` share."""
    parser.add_argument("suite", nargs="?", help="a suite name, or the path of a suite's YAML file")
    parser.add_argument("--algos", nargs="+", help="Zoo algorithm names, or a subset of the suite's agents")
    parser.add_argument("--envs", nargs="+", help="registered env ids")
    parser.add_argument("--gym-packages", nargs="+", default=[], help="modules that register envs")
    for flag, description in {
        "--seeds": f"number of seeds (default: the suite's, or 5; {_DEFAULT_N_TUNING_SEEDS} when tuning)",
        "--steps": "env steps per run (default: the suite's, or the Zoo entry's n_timesteps)",
        "--evaluations": "number of evaluations per run",
        "--eval-episodes": "number of episodes per evaluation",
        "--jobs": "number of concurrent runs (default: one per available CPU or Dask worker)",
    }.items():
        parser.add_argument(flag, type=_parse_positive_int, help=description)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="submit the runs to this Dask scheduler")


def add_backtest_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `backtest`, except --prices. Each one that is given is an argument of `run_backtest`."""

    def add_option(*flags: str, **kwargs: Any) -> None:
        parser.add_argument(*flags, default=argparse.SUPPRESS, **kwargs)

    add_option(
        "--features",
        action="extend",
        nargs="+",
        metavar="COLUMN",
        help="feature columns, whose values are known at the close",
    )
    add_option("--strategies", action="extend", nargs="+", metavar="NAME", help="any of forecaster, copdac and td3_ln")
    add_option(
        "--fill",
        choices=("next", "next_close", "close"),
        help="where an order fills (default: next, which is the next open or, without opens, the next close)",
    )
    add_option("--cost", dest="trading_cost", type=float, help="fraction of the traded value (default: 0.0005)")
    add_option("--holding-cost", type=float, help="fraction of the position's value per row (default: 0)")
    add_option("--seeds", dest="n_seeds", type=_parse_positive_int, help="training seeds per RL strategy (default: 3)")
    add_option("--train-rows", type=_parse_positive_int, help="number of decisions before the first trade")
    add_option("--effort", type=float, help="scales the number of RL training steps (default: 1)")
    add_option("--no-select-features", dest="select_features", action="store_false", help="use every feature")
    add_option(
        "--column", type=lambda text: int(text) if text.isdecimal() else text, help="price column: a name or an index"
    )
    add_option("--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02/2025 is 1 February")
    add_option("--decimal", choices=(".", ","), metavar="CHARACTER", help="decimal separator")
    add_option("--encoding", help="text encoding of the files")


def get_backtest_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_backtest_arguments` that were given."""
    return {name: value for name, value in vars(args).items() if name not in ("handler", "out", "prices")}


def _open_executor(args: argparse.Namespace) -> contextlib.closing["Executor"]:
    from sb3_dpg.benchmark.executors import DaskExecutor, LocalExecutor, count_available_cpus

    if args.scheduler:
        return contextlib.closing(DaskExecutor(args.scheduler, args.jobs, args.gym_packages))
    return contextlib.closing(LocalExecutor(args.jobs or count_available_cpus(), args.gym_packages))


class CommandLine:
    """The parser and the subcommands. The repository's `python -m benchmark` extends it."""

    program_name = "sb3-dpg"
    results_directory = Path("logs/benchmark")
    """The default `--out` of `run` and `report`."""
    suite_directories: Sequence[Path] = ()
    """Directories of named suites, in addition to the built-in one."""

    def __init__(self) -> None:
        self.parser = argparse.ArgumentParser(
            prog=self.program_name, description="Compare and tune RL algorithms over seeds, with confidence intervals."
        )
        self._subparsers = self.parser.add_subparsers(required=True)
        run_parser = self.add_command(
            "run",
            self.run_suite,
            "train the runs of a suite or an ad hoc comparison that have no record yet, then write the report",
            self.results_directory,
        )
        _add_run_arguments(run_parser)
        tune_parser = self.add_command(
            "tune",
            self.tune_suite,
            "search each agent's hyperparameters with Optuna, and write Zoo YAML entries",
            Path("logs/tuned"),
        )
        _add_run_arguments(tune_parser)
        tune_parser.add_argument(
            "--trials",
            type=_parse_positive_int,
            default=50,
            help="total number of trials, including stored ones (default: %(default)s)",
        )
        tune_parser.add_argument(
            "--storage", type=Path, help="Optuna journal to resume from (default: DIR/studies.log)"
        )
        self.add_command(
            "report",
            self.write_reports,
            "write tables and plots from existing records, without training",
            self.results_directory,
        )
        backtest_parser = self.add_command(
            "backtest",
            self.run_backtest,
            "backtest trading strategies that can abstain (by default forecaster and copdac), walk-forward",
            Path("logs/backtest"),
        )
        backtest_parser.add_argument(
            "--prices",
            type=Path,
            action="extend",
            nargs="+",
            required=True,
            metavar="FILE",
            help="one CSV file per asset",
        )
        add_backtest_arguments(backtest_parser)

    def add_command(
        self, name: str, handler: Callable[[argparse.Namespace], int], description: str, default_out: Path | None
    ) -> argparse.ArgumentParser:
        """Add a subcommand.

        :param name: Its name on the command line.
        :param handler: A function from the parsed arguments to the exit status.
        :param description: Its help text.
        :param default_out: The default of its `--out` option.
        :return: Its parser.
        """
        parser = self._subparsers.add_parser(name, help=description, description=description)
        parser.add_argument(
            "--out", type=Path, default=default_out, metavar="DIR", help="output directory (default: %(default)s)"
        )
        parser.set_defaults(handler=handler)
        return parser

    def execute(self, argv: Sequence[str] | None = None) -> int:
        """Run the subcommand in `argv`, which defaults to the process's arguments.

        :return: The exit status: 0, 1 if a run crashed, 2 for invalid input, or 130 after Ctrl-C.
        """
        args = self.parser.parse_args(argv)
        try:
            return args.handler(args)
        except (ValueError, OSError, ModuleNotFoundError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            is_resumable = args.handler in (self.run_suite, self.tune_suite)
            hint = " The same command resumes after the last finished run." if is_resumable else ""
            print(f"Interrupted.{hint}", file=sys.stderr)
            return 130

    def run_suite(self, args: argparse.Namespace) -> int:
        """Handle `run`."""
        from sb3_dpg.benchmark import suites
        from sb3_dpg.benchmark.report import ADHOC_SUITE_NAME
        from sb3_dpg.benchmark.runner import execute_runs

        suite, runs = self._select_runs(args)
        directory = args.out / (Path(args.suite).stem if args.suite else ADHOC_SUITE_NAME)
        # `report` finds a named suite by its name, and any other through this copy.
        suites.save_suite(directory, None if args.suite in suites.find_suites(self.suite_directories) else suite)
        with _open_executor(args) as executor:
            status_counts = execute_runs(runs, directory, executor)
        print(", ".join(f"{count} {status}" for status, count in status_counts.items()))
        self.on_runs_finished(args, suite, directory)
        print(f"Report: {self.write_report(directory, suite)}")
        self.on_reports_written(args)
        return int("crashed" in status_counts)

    def tune_suite(self, args: argparse.Namespace) -> int:
        """Handle `tune`."""
        from sb3_dpg.benchmark.tuning import TrialCrashedError, tune_run, write_entry

        runs = {(run.label, run.env): dataclasses.replace(run, seed=0) for run in self._select_runs(args)[1]}
        n_seeds, storage_path = args.seeds or _DEFAULT_N_TUNING_SEEDS, args.storage or args.out / "studies.log"
        with _open_executor(args) as executor:
            for run in runs.values():
                try:
                    entry, score = tune_run(run, args.trials, n_seeds, storage_path, executor)
                except TrialCrashedError as error:
                    print(f"error: {error}", file=sys.stderr)
                    return 1
                path = args.out / f"{run.algo}.yml"
                write_entry(path, run.entry_name, entry)
                print(f"{run.label} on {run.env} scores {score:.5g} on its tuning seeds: see {path}", flush=True)
        return 0

    def write_reports(self, args: argparse.Namespace) -> int:
        """Handle `report`."""
        from sb3_dpg.benchmark import records, suites

        directories = records.find_record_directories(args.out)
        if not directories:
            raise ValueError(f"--out {args.out} contains no records")
        suite_names = suites.find_suites(self.suite_directories)
        for directory in directories:
            suite, name = suites.read_saved_suite(directory), directory.resolve().name
            if suite is None:
                suite = suites.load_suite(name, self.suite_directories) if name in suite_names else {}
            print(f"Report: {self.write_report(directory, suite)}")
        self.on_reports_written(args)
        return 0

    def run_backtest(self, args: argparse.Namespace) -> int:
        """Handle `backtest`."""
        from sb3_dpg.trading import report, run_backtest

        result = run_backtest(args.prices, output_directory=args.out, **get_backtest_kwargs(args))
        print(f"{report.render_summary(result)}\n\nReport: {args.out / report.REPORT_NAME}")
        return 0

    def write_report(self, directory: Path, suite: "Suite") -> Path:
        """Write the report on the records in `directory`, and return its path."""
        from sb3_dpg.benchmark.report import Report

        return Report(directory, suite).write()

    def on_runs_finished(self, args: argparse.Namespace, suite: "Suite", directory: Path) -> None:
        """Hook that `run` calls after training and before it writes the report in `directory`."""

    def on_reports_written(self, args: argparse.Namespace) -> None:
        """Hook that `run` and `report` call last."""

    def _select_runs(self, args: argparse.Namespace) -> tuple["Suite", list["Run"]]:
        """Return the named suite, or the one that --algos and --envs define, and its runs that match the options."""
        from sb3_dpg.benchmark import suites
        from sb3_dpg.benchmark.runs import import_gym_packages

        import_gym_packages(args.gym_packages)
        if args.suite:
            suite = suites.load_suite(args.suite, self.suite_directories)
        elif args.algos and args.envs:
            suite = {"groups": [{"envs": args.envs, "agents": dict.fromkeys(args.algos)}]}
        else:
            names = ", ".join(suites.find_suites(self.suite_directories))
            raise ValueError(f"Specify a suite (a YAML file or one of: {names}), or both --algos and --envs")
        overrides = {
            name: getattr(args, name)
            for name in ("seeds", "steps", "evaluations", "eval_episodes")
            if getattr(args, name) is not None
        }
        runs = [
            run
            for run in suites.expand_suite(suite, overrides)
            if (not args.envs or run.env in args.envs) and (not args.algos or run.label in args.algos)
        ]
        if not runs:
            raise ValueError(f"No run of suite {args.suite!r} matches --algos {args.algos} and --envs {args.envs}")
        return suite, runs


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `sb3-dpg` command, and return its exit status."""
    return CommandLine().execute(argv)
