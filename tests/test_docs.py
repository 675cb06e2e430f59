import re

import pytest

from docs.make_reference import PAGE, reference
from tests.commands import REPO


def test_the_config_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run: python -m docs.make_reference"


@pytest.mark.parametrize(
    "page", [REPO / "README.md", *sorted(PAGE.parent.glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
