import csv
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import sparsec
from tests.graphs import Graph

NAMES = ["<script>window.hacked=1</script>", "=1+1", '"><img src=x onerror="window.hacked=1">', " @SUM(A1),\r\n-2"]
WIDTHS = [40, 200, 24, 100, 16]

pytestmark = pytest.mark.filterwarnings("ignore:the times vary")


@pytest.fixture(scope="module")
def model():
    g = Graph()
    x = g.input("<b>x</b>", [32, WIDTHS[0]])
    for name, inputs, outputs, sparsity in zip(NAMES, WIDTHS, WIDTHS[1:], (0.9, 0.8, 0, 0.6), strict=False):
        x = g.op("Tanh", g.linear(x, inputs, outputs, sparsity, name=name))
    return g.model(x)


@pytest.fixture(scope="module")
def opened(model, tmp_path_factory):
    """The page of a profile, and all that the browser fetched or complained of."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    path = tmp_path_factory.mktemp("report") / "report.html"
    sparsec.profile(model, threads=1, seconds=0.01, report=path)
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=chromium).new_page(offline=True), []
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.goto(path.as_uri())
        yield page, events


def column(page, number):
    return page.locator(f"#layers td:nth-child({number})").all_text_contents()


def test_the_page_stands_alone_and_names_stay_text(opened):
    page, events = opened
    assert events == []
    assert page.evaluate("window.hacked") is None
    assert (page.locator("script").count(), page.locator("b, img[onerror]").count()) == (1, 0)
    assert set(NAMES[:3]) < set(column(page, 1))
    assert page.locator("#patterns h3").nth(2).get_attribute("title") == NAMES[2]


def test_a_column_sorts_by_its_numbers_in_both_directions(opened):
    page, _ = opened
    by_size = ["200x40", "24x200", "100x24", "16x100"]
    page.get_by_role("button", name="shape").click()
    assert column(page, 2) == by_size
    page.get_by_role("button", name="shape").press("Enter")
    assert column(page, 2) == by_size[::-1]


def test_the_browser_decodes_the_picture_into_the_weights_pattern(opened, model):
    page, _ = opened
    drawn = page.locator("#patterns img").first.evaluate(
        """image => {
            const context = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
            context.drawImage(image, 0, 0);
            return [...context.getImageData(0, 0, image.naturalWidth, image.naturalHeight).data];
        }"""
    )
    weight = np.frombuffer(model.graph.initializer[0].raw_data, np.float32).reshape(40, 200)
    np.testing.assert_array_equal(np.reshape(drawn, (48, 40, 4))[..., 3] > 0, weight.T[:48] != 0)
    assert page.locator("#patterns svg").count() == len(NAMES)
    assert page.locator("#speedups .bars .bar").count() == 2 * len(NAMES)


@pytest.mark.parametrize("width", [375, 1280])
def test_the_page_never_scrolls_sideways(opened, width):
    page, _ = opened
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_no_cell_of_the_csv_is_a_formula(model, tmp_path):
    result = sparsec.analyze(model, csv=tmp_path / "layers.csv")
    rows = list(csv.DictReader((tmp_path / "layers.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == [NAMES[0], "'=1+1", NAMES[2], r"' @SUM(A1),\r\n-2"]
    assert [int(row["bytes"]) for row in rows] == [layer.bytes for layer in result.layers]
