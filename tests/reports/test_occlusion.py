import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn
from torch.utils.data import TensorDataset

from erasing_app import measure_occlusion, write_occlusion_report
from erasing_app.reports.occlusion import print_summary
from erasing_app.reports.occlusion.summary import format_conclusion, format_evaluation_scope
from tests.helpers.manual import read_example
from tests.helpers.runs import read_csv_rows

HTML_MODEL_NAME = '=<script>document.title="x"</script>,\n' + "long" * 20
CLASSES = ["<img src=x onerror=alert(1)>", "猫 & {{ 7 * 7 }}"]
OPTIONS = {"occluders": ["rectangle-black", "patches-black"], "levels": [0.2, 0.5], "classes": CLASSES}
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


class BrightnessClassifier(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, images):
        return images.mean((2, 3)) - self.threshold


def create_dataset():
    labels = torch.arange(100) % 2
    return TensorDataset(labels.float().view(-1, 1, 1, 1).expand(-1, 1, 10, 10), labels)


@pytest.fixture(scope="module")
def classification_result():
    models = {
        HTML_MODEL_NAME: BrightnessClassifier(0.7),
        "robust": [BrightnessClassifier(0.1), BrightnessClassifier(0.2)],
    }
    return measure_occlusion(models, create_dataset(), met={"robust": ["rectangle-black"]}, **OPTIONS)


@pytest.fixture(scope="module")
def segmentation_result():
    dataset = TensorDataset(torch.ones(6, 3, 12, 20), torch.ones(6, 12, 20))
    return measure_occlusion({HTML_MODEL_NAME: nn.Conv2d(3, 2, 1), "robust": nn.Conv2d(3, 2, 1)}, dataset, **OPTIONS)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_ARGUMENTS)


def test_report_csv_files_contain_metrics_and_escaped_names(classification_result, tmp_path):
    write_occlusion_report(classification_result, tmp_path)
    curves = read_csv_rows(tmp_path / "occlusion.csv")
    assert list(curves[0]) == ["model", "occluder", "level", "metric", "value", "low", "high", "image_count"]
    assert [(row["model"], row["level"], row["value"]) for row in curves[:3]] == [
        (f"'{HTML_MODEL_NAME}", level, value) for level, value in [("0.0", "0.0"), ("0.2", "0.0"), ("0.5", "0.5")]
    ]
    assert all(float(row["low"]) <= float(row["value"]) <= float(row["high"]) for row in curves)
    seen = {(row["model"], row["occluder"]) for row in read_csv_rows(tmp_path / "summary.csv") if row["met"] == "True"}
    assert seen == {("robust", "rectangle-black")}
    differences = {row["occluder"]: float(row["value"]) for row in read_csv_rows(tmp_path / "differences.csv")}
    assert differences == {"clean": 0} | dict.fromkeys([*OPTIONS["occluders"], "all", "never met"], -0.25)


def test_conclusion_names_best_model_only_if_significant(classification_result):
    assert format_conclusion(classification_result)[0] == "robust is the most robust to occlusion."
    assert "1 occluder unseen in training" in format_conclusion(classification_result)[1]
    identical_result = measure_occlusion(
        {"a": BrightnessClassifier(0.7), "b": BrightnessClassifier(0.7)}, create_dataset(), **OPTIONS
    )
    assert format_conclusion(identical_result)[0] == "No significant difference between a and b under occlusion."


def test_summary_displays_unseen_row(classification_result, capsys):
    print_summary(classification_result)
    output = capsys.readouterr().out
    assert "unseen" in [line.split()[0] for line in output.splitlines() if line.strip()]
    assert "never met" not in output


def test_conclusion_describes_single_model_on_subset():
    result = measure_occlusion(BrightnessClassifier(0.1), create_dataset(), limit=30, **OPTIONS)
    assert format_conclusion(result)[0] == "Occlusion changes the error of model from 0.0% to 0.0%."
    assert "a random 30 of the 100 test images" in format_evaluation_scope(result)


def test_manual_example_writes_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(read_example("python.md", "measure_occlusion"), namespace)
    [row] = [
        row
        for row in read_csv_rows(Path("report/occlusion.csv"))
        if (row["occluder"], row["level"]) == ("bars-colour", "0.5")
    ]
    assert float(row["value"]) == pytest.approx(namespace["value"])


@pytest.mark.parametrize("result_fixture", ["classification_result", "segmentation_result"])
def test_report_page_is_self_contained_and_fits_viewport(browser, result_fixture, request, tmp_path):
    url = write_occlusion_report(request.getfixturevalue(result_fixture), tmp_path).as_uri()
    page = browser.new_page(offline=True)
    requested_urls = []
    console_messages = []
    page.on("request", lambda http_request: requested_urls.append(http_request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(url)
    assert (requested_urls, console_messages) == ([url], [])
    section_ids = page.evaluate("[...document.querySelectorAll('header, section')].map(part => part.id)")
    assert section_ids == ["conclusion", "summary", "curves", "examples", "classes", "map"]
    assert page.locator("polyline").count() == 4
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.width > 20)")
    assert page.locator("script").count() == 0
    assert HTML_MODEL_NAME in page.text_content("#summary")
    assert "never met" not in page.text_content("body")
    assert CLASSES[1] in page.text_content("#classes")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
