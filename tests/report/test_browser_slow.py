"""The pages in a real Chromium, which is offline."""

import re
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.envs.remote.harness import require
from tests.report.runs import PIXEL, page_on_pair, small_run
from tests.report.test_report import MARKUP

# Each text's colour, and the colour behind it.
COLOURS = """() => [...document.querySelectorAll('h1, h2, h3, p, b, a, td, th, dt, code')].map(element => {
    let behind = element;
    while (getComputedStyle(behind).backgroundColor == 'rgba(0, 0, 0, 0)') behind = behind.parentElement;
    return [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor];
})"""


def luminance(colour):
    scale = 1 if colour.startswith("color(srgb") else 255  # as a note's mixed background is given
    channels = [float(value) / scale for value in re.findall(r"[\d.]+", colour)]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_the_pages_are_inert_legible_and_fit_the_screen():
    require(program := shutil.which("chromium"), "chromium on PATH")
    small_run("a", noise=MARKUP + "w" * 300, images=[PIXEL])
    small_run("b", noise=MARKUP + "w" * 300, images=["http://127.0.0.1:9/screen.png"], rules=[])
    page_on_pair("a", "b")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, timeout=120_000).new_page(offline=True)
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        files = [Path(name).absolute().as_uri() for name in ("a/report.html", "page.html")]
        for file in files:
            page.goto(file)
            assert page.title().endswith("· clawloop")
            assert MARKUP in page.locator(".side").first.inner_text()
            closed = page.locator(".rows > details").nth(2)
            assert not closed.locator(".sides").is_visible()
            closed.locator("summary").click()
            before, after = (side.bounding_box() for side in closed.locator(".side").all())
            assert before["y"] == after["y"]
            assert before["x"] + before["width"] < after["x"]
            assert closed.locator("img").first.evaluate("i => i.decode().then(() => i.naturalWidth)") == 1

            for scheme, width in (("dark", 375), ("light", 1200)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") == width
                for colours in {tuple(pair) for pair in page.evaluate(COLOURS)}:
                    text, behind = (luminance(colour) + 0.05 for colour in colours)
                    assert (text / behind if scheme == "dark" else behind / text) >= 4.5, colours
        assert [url for url in requests if not url.startswith("data:")] == files
        assert complaints == []

        # Were some markup ever to get through, the page's policy would still stop it.
        page.evaluate("""document.body.insertAdjacentHTML('beforeend', '<b onclick="this.remove()">x</b>')""")
        page.locator("body > b").click()
        assert page.locator("body > b").count() == 1
