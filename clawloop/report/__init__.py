"""report.html: one page, with no script and no request, on a run or a comparison."""

import logging
from pathlib import Path

from clawloop.core.errors import ConfigError, describe
from clawloop.core.files import check_replaceable
from clawloop.runs.layout import REPORT

_SIGNS = (" · clawloop</title>\n<style>".encode(), b"content=\"default-src 'none'; style-src 'sha256-")
"""Text from the head of every page that any release has written."""

log = logging.getLogger(__name__)


def check_page_path(file: Path) -> None:
    """Raise `ConfigError` unless a page can go there without replacing a file of the user's."""
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise ConfigError(f"--output: {file} is no HTML file; give a name that ends in .html")
    if not file.parent.is_dir():
        raise ConfigError(f"--output: there is no folder {file.parent}; make it, or name another")
    check_replaceable(file, *_SIGNS)


def try_to_report(run_dir: Path) -> None:
    """Write a run's report. A failure is only logged, since the run's result is already stored."""
    try:
        from clawloop.report.page import write_report

        write_report(run_dir, run_dir / REPORT)
    except Exception as error:
        log.warning("No report was written (%s); `clawloop report %s` tries again.", describe(error), run_dir)
