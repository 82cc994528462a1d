"""The occlusion report: a terminal summary, CSV files and an HTML page."""

from pathlib import Path

from rich.console import Console

from erasing_app.io.manifest import record_outputs
from erasing_app.io.output_directories import OCCLUSION_REPORT_NAMES
from erasing_app.io.output_guard import OutputGuard, create_output_directory
from erasing_app.occlusion.results import OcclusionResult
from erasing_app.reports.occlusion.page import write_occlusion_html_page
from erasing_app.reports.occlusion.summary import format_checkpoint_lines, format_conclusion, format_evaluation_scope
from erasing_app.reports.occlusion.tables import create_terminal_table, write_occlusion_csv_tables


def write_occlusion_report(result: OcclusionResult, folder: Path | str, *, overwrite: bool = False) -> Path:
    """Write report.html, occlusion.csv, summary.csv and differences.csv into `folder`.

    Args:
        result: The return value of `measure_occlusion`.
        folder: The output directory, which is created if necessary.
        overwrite: Whether to replace files of those names that are not unmodified outputs of an earlier report.

    Returns:
        The path of report.html, a self-contained page.

    Raises:
        UserError: One of the files exists and is not an unmodified output, and `overwrite` is false.

    Example:
        >>> import torch
        >>> from torchvision.datasets import FakeData
        >>> from erasing_app import measure_occlusion
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 10))
        >>> result = measure_occlusion(model, FakeData(20, (3, 32, 32)), levels=[0.5])
        >>> write_occlusion_report(result, "report").name
        'report.html'
    """
    directory = Path(folder).expanduser()
    OutputGuard(overwrite=overwrite, overwrite_option="overwrite=True").check_directory(
        directory, OCCLUSION_REPORT_NAMES, "`folder`"
    )
    create_output_directory(directory, "report")
    with record_outputs(directory):
        write_occlusion_csv_tables(result, directory)
        write_occlusion_html_page(result, directory / "report.html")
    return directory / "report.html"


def print_summary(result: OcclusionResult) -> None:
    """Print the summary table, the conclusion and the checkpoints."""
    console = Console(markup=False, highlight=False, emoji=False)
    headline, *sentences = format_conclusion(result)
    console.print(create_terminal_table(result))
    console.print(headline, style="bold")
    console.print(*sentences, format_evaluation_scope(result), sep="\n")
    for line in format_checkpoint_lines(result):
        console.print(line, soft_wrap=True)
