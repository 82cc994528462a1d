import os
import subprocess
import sys
import time

import pytest
from scipy import stats

from erasing_app.errors import UserError
from erasing_app.reports.sweep.table import RunResult, SweepCellResults, SweepResults
from erasing_app.runs.directory import RunDirectory
from erasing_app.settings.presets import list_sweeps
from erasing_app.sweeps import slurm_executor
from erasing_app.sweeps.grid import Grid
from erasing_app.sweeps.planning import plan_runs
from tests.helpers.processes import SERVER, _run
from tests.helpers.runs import read_csv_rows

BASE_SETTINGS = (
    "base: -c mnist-fast -c without/generation -c without/selection --data.batch_size 20 --trainer.max_steps 4\n"
)
MARKUP_LABEL = "=<b>[red]{{7*7}}$x$"


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was not met within {timeout} s."
        time.sleep(0.02)


@pytest.fixture
def run_sweep(cli, tiny_mnist_root, tmp_path):
    def run_command(text, *flags, output_name="out", status=0):
        (tmp_path / "grid.yaml").write_text(BASE_SETTINGS + text, encoding="utf-8")
        flags = [
            *flags,
            "--data.root",
            tiny_mnist_root,
            "--trainer.accelerator",
            "cpu",
            "--out",
            tmp_path / output_name,
        ]
        return cli("sweep", tmp_path / "grid.yaml", *flags, status=status)

    return run_command


def test_sweep_writes_table_and_reuses_runs_of_sibling_sweep(run_sweep, tmp_path):
    grid = "seeds: 2\nmetrics: error\npaper: [7.21±0.17, 6]\n"
    grid += f"grid:\n  variant:\n    plain:\n    '{MARKUP_LABEL}': --model.lr 0\n"
    output = run_sweep(grid, "--trainer.devices", 2).out
    assert all(message in output for message in ("4 run(s) to train", MARKUP_LABEL, "7.21 ± 0.17", "with precision"))
    assert "Shortened" not in output
    plain, other = read_csv_rows(tmp_path / "out/table.csv")
    runs = read_csv_rows(tmp_path / "out/runs.csv")
    errors = [RunDirectory(tmp_path / "out" / run["run"]).read_summary()["test"]["error"] for run in runs]
    assert float(plain["mean"]) == pytest.approx(sum(errors[:2]) / 2)
    assert float(other["difference"]) == pytest.approx((sum(errors[2:]) - sum(errors[:2])) / 2)
    assert (other["variant"], other["paper"]) == (f"'{MARKUP_LABEL}", "0.06")
    assert "<b>[red]" not in (tmp_path / "out/report.html").read_text()

    assert "0 run(s) to train" in run_sweep(grid).out
    output = run_sweep("grid: {--model.lr: [0, 1e-2]}", "--seeds", 1, output_name="second").out
    assert "1 run(s) to train" in output
    assert "Shortened: 1 of 3 seeds." in output
    assert read_csv_rows(tmp_path / "second/runs.csv")[0]["run"] == f"../out/{runs[2]['run']}"


def test_sweep_read_requires_original_flags_and_preserves_report(run_sweep, tmp_path):
    grid = "seeds: 1\ngrid:\n  variant:\n    off:\n    20: --model.lr 0"
    run_sweep(grid, "--only", "off", "--trainer.max_steps", 3)
    assert "has no finished run" in run_sweep(grid, "--read", status=2).err
    assert [row["seeds"] for row in read_csv_rows(tmp_path / "out/table.csv")] == ["1"]
    assert "Incomplete: 1 of 2" in run_sweep(grid, "--read", "--trainer.max_steps", 3).out
    assert [(row["variant"], row["seeds"]) for row in read_csv_rows(tmp_path / "out/table.csv")] == [
        ("off", "1"),
        ("20", "0"),
    ]


def test_sweep_rejects_override_of_axis(run_sweep):
    output = run_sweep("grid: {--model.lr: [0.02, 0.04]}", "--only", 0.02, "--model.lr", 0.03, status=2).err
    assert "--model.lr is an axis of the grid" in output


def test_limited_test_batches_are_reported(cli, tiny_mnist_root, tmp_path):
    flags = [
        *BASE_SETTINGS.split()[1:],
        "--data.root",
        tiny_mnist_root,
        "--trainer.accelerator=cpu",
        "--run_dir",
        tmp_path / "run",
    ]
    assert "only the first batches" in cli("fit", *flags, "--trainer.limit_test_batches=1").out
    assert (
        "only the first batches" in cli("test", "--ckpt_path", tmp_path / "run", "--trainer.limit_test_batches=1").out
    )
    assert "only the" not in cli("test", "--ckpt_path", tmp_path / "run").out


def test_parse_fit_arguments_keeps_integer_batch_limit():
    expression = (
        "planning.parse_fit_arguments(['-c', 'mnist-fast', '--trainer.limit_test_batches=1']).settings['trainer']"
    )
    code = f"import erasing_app.commands.sweep; from erasing_app.sweeps import planning; print({expression})"
    assert "'limit_test_batches': 1," in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_sweep_continues_after_failed_cell(run_sweep, tmp_path):
    result = run_sweep("seeds: 1\ngrid: {--model.aux_lr: [1.0e+38, 0.01]}", status=1)
    assert "1e+38, seed 0: The " in result.err
    assert "Incomplete: 1 of 2 runs" in result.out
    assert [row["seeds"] for row in read_csv_rows(tmp_path / "out/table.csv")] == ["0", "1"]


def test_sweep_resumes_after_sigkill_without_repeating_cells(run_sweep, tiny_mnist_root, tmp_path):
    grid = "seeds: 1\ngrid: {--trainer.max_steps: [4, 200, 5]}"
    assert "About 0:00:" in run_sweep(grid, "--estimate", "--only", 4).out
    assert not (tmp_path / "out").exists()
    flags = [
        tmp_path / "grid.yaml",
        "--data.root",
        tiny_mnist_root,
        "--trainer.accelerator=cpu",
        "--out",
        tmp_path / "out",
    ]
    process = SERVER.Process(target=_run, args=(["sweep", *flags], None, 0, os.environ.copy()))
    process.start()
    try:
        wait_until(lambda: not process.is_alive() or any(tmp_path.glob("out/runs/200-*/last.ckpt")))
    finally:
        process.kill()
    first, second = (RunDirectory(next(tmp_path.glob(f"out/runs/{name}-*"))) for name in (4, 200))
    modification_time = first.last_checkpoint_path.stat().st_mtime_ns
    log_path = next(tmp_path.glob("out/logs/200-*"))
    wait_until(lambda: "Resume with" in log_path.read_text() or second.is_finished)
    assert not second.is_finished
    assert "2 run(s) to train" in run_sweep(grid).out
    assert first.last_checkpoint_path.stat().st_mtime_ns == modification_time
    assert 0 < second.read_summary()["resumed_from_step"] < 200


def test_sweep_runs_through_submitit(run_sweep, monkeypatch, tmp_path):
    monkeypatch.setattr(slurm_executor, "CLUSTER", "local")
    monkeypatch.setattr(slurm_executor, "POLL_SECONDS", 0.2)
    grid = "seeds: 1\ngrid: {--model.lr: [0.01]}"
    assert "partitoin" in run_sweep(grid, "--slurm", "partitoin=gpu", status=2).err
    assert "1/1 Finished" in run_sweep(grid, "--slurm", "gpus_per_node=0", "slurm_partition=gpu").out
    assert read_csv_rows(tmp_path / "out/runs.csv")[0]["steps"] == "4"


def test_summarize_metric_uses_student_interval_over_shared_seeds():
    def create_cell(label, errors):
        return SweepCellResults(
            (label,), {}, {seed: RunResult(None, {"error": error}, {}, 1, 1, "") for seed, error in enumerate(errors)}
        )

    first = [0.1, 0.2, 0.15, 0.9]
    second = [0.08, 0.19, 0.11]
    cells = [create_cell("a", first), create_cell("b", second)]
    summary = SweepResults("", ["variant"], ["error"], "test", cells, 4, []).summarize_metric(cells[1], "error")
    assert (summary.difference_low, summary.difference_high) == pytest.approx(
        stats.ttest_rel(second, first[:3]).confidence_interval()
    )
    assert summary.std == pytest.approx(stats.tstd(second))


def test_plan_runs_drops_cells_that_overrides_contradict(tmp_path):
    cells = Grid.from_file(list_sweeps()["erasing/table1"], "").filter_sweep_cells(
        ["cifar-10", "ResNet-20", "ResNet-32", "erasing"]
    )
    planned_runs, changes = plan_runs(cells, [], ["--model.arch=resnet-32", "--trainer.max_steps=9"], 1, tmp_path)
    assert ([str(planned_run.cell) for planned_run in planned_runs], changes) == (
        ["CIFAR-10, ResNet-32, erasing"],
        ["--trainer.max_steps 9"],
    )
    with pytest.raises(UserError, match="the same"):
        plan_runs(cells, [], ["--model.arch=swift"], 1, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {--model.arch: [swift, swfit]}", "In the cell swfit: Unknown network"),
        ("grid: {--model.lrr: [1]}", "Did you mean '--model.lr'"),
        ("metrics: eror\ngrid: {--model.lr: [1]}", "Did you mean 'error'"),
        ("curve: error\ngrid: {--model.lr: [1]}", "--data.test_curve"),
        ("gird: {}", "Did you mean 'grid'"),
        ("grid: {variant: [a, b]}", "The axis 'variant'"),
        ("grid: {--seed_everything: [1]}", "Use --seeds"),
        ("split: val\ngrid: {--model.lr: [1]}", "--data.val_size"),
        ("metrics: [error]\npaper: [1]\ngrid: {--model.lr: [1, 2]}", "an entry for each of: 1, 2"),
        ("seeds: 99999\ngrid: {--model.lr: [1]}", "more than 10,000 runs"),
    ],
)
def test_sweep_rejects_invalid_grid_before_running(run_sweep, tmp_path, text, message):
    assert message in run_sweep(text, status=2).err
    assert not (tmp_path / "out").exists()
