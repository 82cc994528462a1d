import signal

from erasing_app.runs.directory import RunDirectory
from tests.helpers.runs import assert_same_run


def test_mnist_fast_learns_and_resumes_exactly(cli, tiny_mnist_root, tmp_path, run_at_step):
    fit_args = [
        "fit",
        "-c",
        "mnist-fast",
        "--data.root",
        tiny_mnist_root,
        "--data.batch_size=32",
        "--trainer.max_epochs=8",
    ]
    fit_args += ["--data.package_size=256", "--trainer.accelerator=cpu", "--run_dir"]
    cli(*fit_args, tmp_path / "uninterrupted")
    assert RunDirectory(tmp_path / "uninterrupted").read_summary()["test"]["error"] < 0.3

    run_at_step(18, lambda: signal.raise_signal(signal.SIGTERM))
    cli(*fit_args, tmp_path / "resumed", status=128 + signal.SIGTERM)
    cli(*fit_args, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
