"""`python -m benchmark`: the `sb3-dpg` subcommands on the repository's suites, plus `speed` and `trading`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from benchmark import RESULTS_DIRECTORY, SUITE_DIRECTORIES
from sb3_dpg.cli import CommandLine, add_backtest_arguments, get_backtest_kwargs

if TYPE_CHECKING:
    from sb3_dpg.benchmark.suites import Suite


class RepositoryCommandLine(CommandLine):
    """The command line of a checkout. Its results go to `benchmark/results/` and update `docs/results.md`."""

    program_name = "python -m benchmark"
    results_directory = RESULTS_DIRECTORY
    suite_directories = SUITE_DIRECTORIES

    def __init__(self) -> None:
        super().__init__()
        speed = self.add_command("speed", self.run_speed_benchmarks, "time sb3_dpg against other libraries", None)
        speed.add_argument("sections", nargs="*", help="online, compiled, deep, breadth or gpu (default: all but gpu)")
        speed.add_argument("--effort", type=float, default=1.0, help="scales the number of steps (default: 1)")
        trading = self.add_command(
            "trading", self.compare_strategies, "backtest every trading strategy walk-forward", Path("logs/trading")
        )
        trading.add_argument("--prices", type=Path, metavar="FILE", help="default: a synthetic market and the S&P 500")
        add_backtest_arguments(trading)

    def run_speed_benchmarks(self, args: argparse.Namespace) -> int:
        """Handle `speed`."""
        from benchmark.speed import run_sections

        run_sections(args.sections, args.effort, args.out)
        return 0

    def compare_strategies(self, args: argparse.Namespace) -> int:
        """Handle `trading`."""
        from benchmark.trading import compare_strategies

        print(compare_strategies(args.prices, args.out, **get_backtest_kwargs(args)))
        return 0

    def write_report(self, directory: Path, suite: "Suite") -> Path:
        """Write the report, with the sections that the paper suites add."""
        from benchmark.paper_report import PaperReport

        return PaperReport(directory, suite).write()

    def on_runs_finished(self, args: argparse.Namespace, suite: "Suite", directory: Path) -> None:
        """Measure the missing results of the selected envs in the suite's `scored_as` and `noise_sweep`."""
        from benchmark.bandit_noise import measure_sweep
        from benchmark.planner import measure_reference_returns

        for key, measure in (("scored_as", measure_reference_returns), ("noise_sweep", measure_sweep)):
            measure([env_id for env_id in suite.get(key, ()) if not args.envs or env_id in args.envs], directory)

    def on_reports_written(self, args: argparse.Namespace) -> None:
        """Update `docs/results.md` and the README if the output directory is `benchmark/results/`."""
        from benchmark import results_page

        if args.out.resolve() == RESULTS_DIRECTORY.resolve():
            print(f"Summary: {results_page.update_pages(RESULTS_DIRECTORY)}")


if __name__ == "__main__":
    sys.exit(RepositoryCommandLine().execute())
