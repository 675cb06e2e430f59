"""From a run or a comparison to one HTML file. The templates escape everything that they are given."""

import base64
import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from clawloop.core.files import write_atomically
from clawloop.core.messages import counted, shorten
from clawloop.report import single, transcripts
from clawloop.report.charts import Chart, Series
from clawloop.report.run_data import RunData
from clawloop.report.single import live_context
from clawloop.runs.export.diff import as_diff

_TEMPLATES = Path(__file__).with_name("templates")


def write_report(run_dir: Path, file: Path) -> None:
    write_page("single.html", single.page_context(RunData(run_dir)) | live_context(run_dir), file)


def write_page(template: str, context: dict[str, Any], file: Path) -> None:
    page = _templates().get_template(template).render(context)
    write_atomically(file, [page.encode(errors="backslashreplace")])


def _figure(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form).replace("-", "−")


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _tick(value: float) -> str:
    size, suffix = next(((n, s) for n, s in ((1e6, "M"), (1e3, "k")) if abs(value) >= n), (1, ""))
    return _figure(value / size, "g") + suffix


def _brief(value: object, limit: int) -> str:
    return shorten(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), limit)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "reward": lambda value: _figure(value, "z,.3f"),
        "signed": lambda value: _figure(value, "+z,.3f"),
        "n": lambda value: _figure(value, ","),
        "of": counted,
        "usd": lambda value: f"${value:,.{2 if value >= 1 else 4}f}" if value else "–",
        "duration": _duration,
        "tick": _tick,
        "brief": _brief,
        "lines": transcripts.lines_of,
        "diff": as_diff,
        "tone": single.tone_of,
        "chart": lambda series: Chart.of((Series(*each) for each in series), by_step=False),
        "template": lambda path: templates.from_string(path.read_text(encoding="utf-8")),
    }
    style = (_TEMPLATES / "style.css").read_text(encoding="utf-8")
    templates.globals |= {
        "style": Markup(style),
        "style_hash": base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    }
    return templates
