"""Per-model preprocessing, checkpoints, image counts and units in occlusion and sweep reports."""

import numpy as np
import pytest
import torch
from torch import nn

from erasing_app.occlusion.evaluation import evaluate_occlusion
from erasing_app.occlusion.inputs import EvaluationSubset, ModelGroup
from erasing_app.occlusion.protocol import OcclusionProtocol
from erasing_app.occlusion.scorers.classification import ClassificationScorer
from erasing_app.packages.samples import Arrays
from erasing_app.reports.occlusion import print_summary, write_occlusion_report
from erasing_app.reports.occlusion.summary import format_conclusion, format_percent
from erasing_app.reports.sweep import print_sweep_table, write_sweep_report
from erasing_app.reports.sweep.table import RunResult, SweepCellResults, SweepResults
from erasing_app.reports.terminal import format_score
from tests.helpers.runs import read_csv_rows

LABELS = torch.arange(20) % 2
BRIGHT = Arrays((LABELS * 250).byte().view(-1, 1, 1, 1).repeat(1, 1, 10, 10), LABELS)
DIM = Arrays(BRIGHT.images // 2, LABELS)


class ThresholdClassifier(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, images):
        return images.float().mean((2, 3)) - self.threshold


def measure_models(models, samples=BRIGHT):
    protocol = OcclusionProtocol.create_occlusion_protocol((1, 10, 10), [0.5], ["rectangle-black"], [0.2, 0.6])
    return evaluate_occlusion(
        models,
        EvaluationSubset(samples.get_batch, np.arange(20), 20, excluded_count=7),
        protocol,
        ClassificationScorer("ab"),
    )


def test_evaluate_occlusion_uses_preprocessing_of_each_model():
    models = {
        "a": ModelGroup([ThresholdClassifier(150)]),
        "b": ModelGroup([ThresholdClassifier(150)], get_batch=DIM.get_batch),
        "c": ModelGroup([ThresholdClassifier(20)]),
    }
    joint_result = measure_models(models)
    assert [joint_result.clean(name).value for name in models] == [0, 0.5, 0]
    for name, samples in {"a": BRIGHT, "b": DIM, "c": BRIGHT}.items():
        single_result = measure_models({name: ModelGroup(models[name].networks)}, samples)
        assert joint_result.score(name) == pytest.approx(single_result.score(name))
        np.testing.assert_allclose(
            joint_result.compute_sensitivity_map(name), single_result.compute_sensitivity_map(name)
        )
        np.testing.assert_equal(joint_result.examples.inputs[name], single_result.examples.inputs[name])


@pytest.mark.parametrize(("thresholds", "expected"), [((20, 150), 0.25), ((150, 20), -0.25)])
def test_report_difference_has_one_sign(thresholds, expected, tmp_path, capsys):
    result = measure_models(
        {name: ModelGroup([ThresholdClassifier(value)]) for name, value in zip("ab", thresholds, strict=True)}
    )
    page = write_occlusion_report(result, tmp_path).read_text()
    print_summary(result)
    assert {row["occluder"]: float(row["value"]) for row in read_csv_rows(tmp_path / "differences.csv")}[
        "all"
    ] == expected
    assert f"{format_percent(expected, True)} points" in format_conclusion(result)[1]
    for text in (page, capsys.readouterr().out):
        assert text.count(format_percent(expected, True)) >= 3
        assert format_percent(-expected, True) not in text


def test_report_names_checkpoints_and_image_counts(tmp_path, capsys):
    paths = ["[red]<b>/1/best.ckpt", "2/last.ckpt"]
    result = measure_models({"a": ModelGroup([ThresholdClassifier(20), ThresholdClassifier(30)], checkpoints=paths)})
    page = write_occlusion_report(result, tmp_path).read_text()
    print_summary(result)
    terminal = " ".join(capsys.readouterr().out.split())
    assert ", ".join(paths) in terminal
    assert "[red]&lt;b&gt;/1/best.ckpt, 2/last.ckpt" in page
    assert "Excluded 7 other image(s)" in terminal
    assert "Excluded 7 other image(s)" in page
    assert list(read_csv_rows(tmp_path / "summary.csv")[0].items())[-2:] == [
        ("image_count", "20"),
        ("checkpoint", "; ".join(paths)),
    ]
    assert {row["image_count"] for row in read_csv_rows(tmp_path / "occlusion.csv")} == {"20"}


def test_sweep_report_does_not_scale_non_fraction_scores(tmp_path, capsys):
    run = RunResult(tmp_path / "run", {"mae": 3.5}, {}, 2, 1.0, "32 on CPU", scores_are_fractions=False)
    cell = SweepCellResults(("plain",), {"mae": (2.25 / 100, None)}, {0: run})
    results = SweepResults("title", ["variant"], ["mae"], "test", [cell], 1, [])
    print_sweep_table(results)
    for text in (capsys.readouterr().out, write_sweep_report(results, tmp_path, None).read_text()):
        assert "3.5000" in text
        assert "2.2500" in text
        assert "mae, %" not in text
    header = (tmp_path / "table.csv").read_text().splitlines()[0]
    assert (
        header == "variant,metric,seeds,mean,std,difference,low,high,paper,paper_std,trained_in,shortened,image_count"
    )


@pytest.mark.parametrize(
    ("name", "is_fraction", "expected"), [("error", True, "25.00%"), ("loss", True, "0.2500"), ("mae", False, "0.2500")]
)
def test_format_score_uses_percent_only_for_fractions(name, is_fraction, expected):
    assert format_score(name, 0.25, is_fraction) == expected


def test_sweep_table_shows_image_count(tmp_path, capsys):
    run = RunResult(tmp_path / "run", {"error": 0.25, "image_count": 137}, {}, 2, 1.0, "32 on CPU")
    results = SweepResults("title", ["variant"], ["error"], "test", [SweepCellResults(("plain",), {}, {1: run})], 1, [])
    print_sweep_table(results)
    assert "137" in capsys.readouterr().out.split()
    assert "<td>137</td>" in write_sweep_report(results, tmp_path, None).read_text()
    for name in ("table.csv", "runs.csv"):
        assert [row["image_count"] for row in read_csv_rows(tmp_path / name)] == ["137"]
