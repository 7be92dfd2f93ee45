"""`latechunk bench`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from latechunk.errors import LatechunkError
from latechunk.utils.options import (
    DEFAULT_MODEL,
    HTML_REPORT,
    JSON_REPORT,
    THREADS,
    Option,
)
from latechunk_bench.performance.config import BenchmarkConfig
from latechunk_cli.models import resolve_bundle
from latechunk_cli.output import print_notice, validate_output_files


def run_benchmark(
    bundle: Annotated[
        str | None, Option(f"A bundle, or a model to export. Default: {DEFAULT_MODEL}.", "BUNDLE")
    ] = None,
    /,
    *,
    threads: Annotated[int | None, THREADS] = None,
    json: Annotated[Path | None, JSON_REPORT] = None,
    html: Annotated[Path | None, HTML_REPORT] = None,
    compare: Annotated[
        Path | None,
        Option(
            "Exit with status 1 on a regression from these results.", "OLD.json", group="Output"
        ),
    ] = None,
    **options: Annotated[Any, BenchmarkConfig],
) -> int:
    """Measure throughput, latency and memory, against baselines and the machine's roofline."""
    from latechunk.utils.system import count_usable_cores
    from latechunk_bench.performance import runner
    from latechunk_bench.performance.report.html import write_html_report
    from latechunk_bench.performance.report.regressions import find_regressions
    from latechunk_bench.performance.report.tables import create_report
    from latechunk_bench.performance.results import BenchmarkResults

    # A run can take an hour, so the arguments are validated first.
    previous_results = BenchmarkResults.read(compare) if compare else None
    validate_output_files(json, html)
    for interpreter in (options["optimum_python"], options["vllm_python"]):
        if interpreter and not interpreter.is_file():
            raise LatechunkError(f"there is no Python at {interpreter}")
    needs_bundle = bundle or options["triton"] or not (options["server"] or options["url"])
    config = BenchmarkConfig(
        bundle=resolve_bundle(bundle) if needs_bundle else None,
        threads=threads or count_usable_cores(),
        **options,
    )

    results = runner.run_benchmark(config)
    if json:
        results.write(json)
    create_report(results).print()
    if html:
        write_html_report(results, html)
    regressions = find_regressions(previous_results, results) if previous_results else []
    for line in regressions:
        print(f"latechunk: regression: {line}", file=sys.stderr)
    failed_rows = [row for row in results.rows if row.failure_log is not None]
    for row in failed_rows:
        print_notice(f"{row.implementation} on {row.workload} {row.note}")
    if not results.get_timed_rows():
        raise LatechunkError("no workload was timed: the report's warnings have the reasons")
    return 1 if regressions or failed_rows else 0
