import json
import signal

import onnxruntime
import pytest
import torch
from PIL import Image

from erasing_app import Trained
from erasing_app.cli import main
from erasing_app.datamodules import People
from erasing_app.datasets.preprocessing import convert_to_tensor
from erasing_app.errors import UserError
from erasing_app.tasks import ReIdentification
from tests.helpers.annotation_writers import write_reid_dataset
from tests.helpers.processes import launch_processes
from tests.helpers.runs import COUNT_KEYS, assert_same_run, read_csv_rows

SMALL_MODEL_ARGS = [
    "--model.arch=test_resnet",
    "--model.pretrained=false",
    "--model.last_stride=2",
    "--data.size=[64,32]",
]
SMALL_MODEL_ARGS += [
    "--data.batch_size=16",
    "--data.package_size=32",
    "--trainer.accelerator=cpu",
    "--trainer.precision=32-true",
]


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    return write_reid_dataset(tmp_path_factory.mktemp("people") / "Market-1501-v15.09.15").parent


@pytest.fixture(scope="module")
def run(dataset_root, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("reidentification")
    flags = ["--trainer.max_steps=30", "--data.val_size=2", f"--data.root={dataset_root}", f"--run_dir={run_directory}"]
    main(["fit", "-c", "market1501-fast", *SMALL_MODEL_ARGS, *flags])
    return run_directory


def read_summary(run):
    return json.loads((run / "summary.json").read_text())


def test_fit_learns_identities(run):
    summary = read_summary(run)
    assert summary["test"]["rank1"] >= 0.75
    assert tuple(summary["test"]) == (*ReIdentification.score_names, *COUNT_KEYS)
    assert summary["test"]["map"] <= summary["test"]["map_steps"]
    assert (summary["queries"], summary["queries_without_match"]) == (5, 1)
    identities = {
        split: {row["target"] for row in read_csv_rows(run / "splits.csv") if row["split"] == split}
        for split in ("train", "val")
    }
    assert (len(identities["train"]), len(identities["val"]), identities["train"] & identities["val"]) == (6, 2, set())


@pytest.mark.parametrize("method", ["ide", "trinet"])
def test_fit_reduces_loss_with_each_method(cli, dataset_root, tmp_path, method):
    flags = [
        "--trainer.max_steps=30",
        "--trainer.log_every_n_steps=10",
        "--data.root",
        dataset_root,
        "--run_dir",
        tmp_path,
    ]
    cli("fit", "-c", "market1501", "-c", f"with/{method}", "-c", "without/erasing", *SMALL_MODEL_ARGS, *flags)
    first_loss, _, last_loss = (float(row["train/loss"]) for row in read_csv_rows(tmp_path / "metrics.csv"))
    assert last_loss < 0.8 * first_loss


def test_svdnet_freezes_orthogonal_layer_seven_times(cli, dataset_root, tmp_path, monkeypatch):
    is_orthogonal_by_step = []

    def record_orthogonality(task, *_):
        weight = task.network[1].head.layer.weight
        is_orthogonal_by_step.append(
            bool((weight @ weight.T).fill_diagonal_(0).abs().max() < 1e-7 * weight.square().sum())
        )

    monkeypatch.setattr(ReIdentification, "on_train_batch_end", record_orthogonality)
    flags = ["--trainer.max_steps=34", "--model.milestones=[0.99]", "--data.root", dataset_root, "--run_dir", tmp_path]
    cli("fit", "-c", "market1501", "-c", "with/svdnet", *SMALL_MODEL_ARGS, *flags)
    assert is_orthogonal_by_step == [False] * 6 + [True, True, False, False] * 7


def test_selection_keeps_identity_groups(cli, dataset_root, tmp_path, monkeypatch):
    batch_targets = []
    monkeypatch.setattr(
        ReIdentification, "on_train_batch_start", lambda task, batch, index: batch_targets.append(batch.targets)
    )
    flags = ["--trainer.max_steps=4", "--data.root", dataset_root, "--run_dir", tmp_path]
    cli("fit", "-c", "market1501-fast", "-c", "with/robust", *SMALL_MODEL_ARGS, *flags)
    groups = torch.cat(batch_targets).view(16, 4)
    assert (groups == groups[:, :1]).all()


def test_predict_distances_match_exported_embeddings(cli, run, dataset_root, tmp_path):
    queries, gallery = (next(dataset_root.glob(f"*/{name}")) for name in ("query", "bounding_box_test"))
    flags = ["predict", "--ckpt_path", run, "--images", queries, "--out", tmp_path / "m.csv"]
    assert "--gallery" in cli(*flags, status=2).err
    cli(*flags, "--gallery", gallery, queries, "--top_k", 3, "--draw", tmp_path / "drawn")
    rows = read_csv_rows(tmp_path / "m.csv")
    assert [row["rank"] for row in rows] == ["1", "2", "3"] * 5
    assert all(row["path"] != row["match"] for row in rows)
    assert rows[0]["match"].startswith(f"{gallery}/0011")
    assert len(list((tmp_path / "drawn").glob("*.png"))) == 5

    cli("export", "--ckpt_path", run, "--out", tmp_path / "m.onnx")
    pair = torch.stack([convert_to_tensor(Image.open(rows[0][key])) for key in ("path", "match")])
    (embeddings,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["embeddings"], {"images": pair.numpy()})
    assert torch.pdist(torch.from_numpy(embeddings)).item() == pytest.approx(float(rows[0]["distance"]), abs=2e-4)
    torch.testing.assert_close(Trained(run).task(pair.flip(3)), torch.from_numpy(embeddings))


def test_occlusion_occludes_only_queries(cli, run, tmp_path):
    cli("occlusion", run, "--occluders", "side-black", "--levels", 1, "--out", tmp_path)
    values = {
        (row["metric"], float(row["level"])): float(row["value"]) for row in read_csv_rows(tmp_path / "occlusion.csv")
    }
    for metric in ("map", "rank1"):
        assert values[metric, 0] == pytest.approx(read_summary(run)["test"][metric], abs=1e-6)
    assert values["rank1", 1] <= 0.25
    assert "all 5 test queries" in (tmp_path / "report.html").read_text()


def test_people_reads_all_layouts_and_scores_other_identities(cli, run, tmp_path):
    layout_paths = {"duke": "DukeMTMC-reID", "cuhk03-labeled": "np/labeled", "cuhk03-detected": "np/detected"}
    for name, layout_path in layout_paths.items():
        write_reid_dataset(tmp_path / layout_path, name.partition("-")[0])
    for name, layout_path in layout_paths.items():
        data = People(root=tmp_path, name=name)
        assert (data.index.directory, len(data.classes), len(data.splits.test)) == (tmp_path / layout_path, 8, 5 + 15)
    for name, message in ((None, "several datasets"), ("market1501", "no market1501")):
        with pytest.raises(UserError, match=message):
            _ = People(root=tmp_path, name=name).index
    flags = ["-c", "with/duke", "--data.root", tmp_path, "--data.val_size", 0, "--out", tmp_path / "test.json"]
    cli("test", "--ckpt_path", run, *flags)
    assert json.loads((tmp_path / "test.json").read_text()).items() > read_summary(run)["test"].items()


def test_people_summary_lists_skipped_files(tmp_path):
    write_reid_dataset(tmp_path)
    first = min((tmp_path / "query").glob("*.jpg"))
    (tmp_path / "query/portrait.jpg").write_bytes(first.read_bytes())
    (tmp_path / "query/0012_c1s1_1.jpg").write_bytes(b"")
    first.rename(f"{first}.jpg")
    description = People(root=tmp_path).format_summary()
    assert all(text in description for text in ("portrait.jpg: not named", "1.jpg: unreadable", "5 queries"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data.per_person=null", "--data.per_person 4"),
        ("--data.per_person=5", "a larger multiple of it"),
        ("--trainer.accumulate_grad_batches=8", "in groups of 4"),
        ("--data.erasing.within=objects", "needs their boxes"),
        ("--data.val_size=8", "less than the 8 identities"),
    ],
)
def test_fit_rejects_invalid_settings(cli, dataset_root, tmp_path, flag, message):
    flags = [flag, "--data.root", dataset_root, "--run_dir", tmp_path]
    assert message in cli("fit", "-c", "market1501-fast", *SMALL_MODEL_ARGS, *flags, status=2).err


def test_fit_in_two_processes_matches_single_process_scores(cli, dataset_root, tmp_path):
    flags = ["--trainer.max_steps=4", "--data.root", dataset_root, "--run_dir", tmp_path]
    assert launch_processes(
        "fit", "-c", "market1501-fast", "-c", "with/selection", *SMALL_MODEL_ARGS, *flags, world_size=2
    ) == [0, 0]
    cli("test", "--ckpt_path", tmp_path, "--out", tmp_path / "test.json")
    scores = json.loads((tmp_path / "test.json").read_text())
    del scores["checkpoint"]
    assert scores == pytest.approx(read_summary(tmp_path)["test"])


def test_svdnet_resumes_exactly_in_every_phase(cli, dataset_root, tmp_path, run_at_step):
    fit_args = [
        "fit",
        "-c",
        "market1501",
        "-c",
        "with/svdnet",
        *SMALL_MODEL_ARGS,
        "--trainer.max_steps=34",
        "--data.root",
        dataset_root,
    ]
    cli(*fit_args, "--run_dir", tmp_path / "uninterrupted")
    for step in (6, 11, 16):
        run_at_step(step, lambda: signal.raise_signal(signal.SIGTERM))
        cli(*fit_args, "--run_dir", tmp_path / "resumed", status=143)
    cli(*fit_args, "--run_dir", tmp_path / "resumed")
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
