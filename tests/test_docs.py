import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from clawloop import LLMClientConfig
from clawloop.config.llm import MODELS
from clawloop.core.errors import install_command
from clawloop.llm.prices import has_price
from docs.make_reference import PAGE, reference
from tests.commands import REPO

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md")), *sorted(REPO.glob("examples/**/*.md"))]


def test_the_config_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run: python -m docs.make_reference"


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def links_of(page):
    """Each relative link, as (file, anchor)."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def anchors_of(page):
    """The ids that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_links_lead_to_files_and_headings(page):
    broken = [
        (file, anchor)
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = (REPO / "docs/README.md").resolve()
    assert set(index.parent.glob("*.md")) - {file for file, _ in links_of(index)} <= {index}


SHIPPED = [
    *PAGES,
    *REPO.glob("configs/*.*"),
    *REPO.glob("examples/**/*.yaml"),
    *REPO.glob("examples/**/*.py"),
]


def test_every_openai_model_that_is_shown_is_a_current_one():
    shown = {
        name
        for file in SHIPPED
        for name in re.findall(r"(?:model\W{1,4}|ask\(.)(gpt-[\w.-]*\w)", file.read_text())
    }
    assert shown == set(MODELS.values())
    types = Path(find_spec("openai").origin).parent / "types/shared/chat_model.py"
    current, _, retiring = types.read_text().partition("Deprecated values")
    for model in shown:
        assert f'"{model}"' in current
        assert f'"{model}"' not in retiring
        assert has_price(LLMClientConfig(model=model))


def test_no_install_command_names_the_project_on_an_index():
    texts = [file.read_text() for file in (*SHIPPED, *REPO.glob("clawloop/**/*.py"))]
    commands = re.findall(r"pip install \W?clawloop.*", "\n".join([*texts, install_command("local")]))
    assert [command for command in commands if " @ " not in command] == []
