"""Speed benchmarks of sb3_dpg against other libraries. Run them on an otherwise idle machine."""

import contextlib
from pathlib import Path

from benchmark.speed import breadth, deep, gpu, online
from benchmark.speed.timing import limit_cores
from sb3_dpg.benchmark import markdown
from sb3_dpg.benchmark.metadata import get_run_metadata
from sb3_dpg.common import validation

CPU_SECTIONS = {
    "online": online.run_python_loop_section,
    "compiled": online.run_compiled_loop_section,
    "deep": deep.run_section,
    "breadth": breadth.run_section,
}
SECTIONS = CPU_SECTIONS | {"gpu": gpu.run_section}
_ALL_CORE_SECTIONS = ("deep", "breadth")


def run_sections(names: list[str], effort: float, output_directory: Path | None) -> None:
    """Run speed benchmarks, and print a Markdown page for each.

    :param names: Keys of `SECTIONS`; an empty list selects `CPU_SECTIONS`.
    :param effort: Factor on the measurement time.
    :param output_directory: If not None, each page is also written to `speed/NAME.md` under it.
    """
    validation.check_float("--effort", effort, open_low=True)
    for name in [validation.check_choice("section", name, SECTIONS) for name in names] or CPU_SECTIONS:
        with contextlib.nullcontext() if name in _ALL_CORE_SECTIONS else limit_cores(1):
            blocks = SECTIONS[name](effort)
        hardware = get_run_metadata()["hardware"]
        method = (
            f"`python -m benchmark speed {name}` on {markdown.escape(hardware['cpu'])} "
            f"({'/'.join(hardware['blas'])} BLAS kernels). "
            "Wall-clock medians of interleaved rounds"
            + ("." if name in _ALL_CORE_SECTIONS else ", on one core unless stated.")
        )
        page = markdown.join_blocks([f"# Speed: {name}", method, *blocks])
        print(page, flush=True)
        if output_directory is not None:
            markdown.write_page(output_directory / "speed" / f"{name}.md", page)
