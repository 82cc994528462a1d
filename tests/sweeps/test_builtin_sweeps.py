import pytest

from erasing_app.settings.presets import list_sweeps
from erasing_app.sweeps.grid import Grid
from erasing_app.sweeps.planning import parse_fit_arguments
from tests.helpers.annotation_writers import write_detection_dataset, write_reid_dataset
from tests.helpers.dataset_writers import write_cifar, write_class_directories, write_idx
from tests.helpers.runs import read_csv_rows

SWIFT_FLAGS = ["--model.arch=swift", "--data.batch_size=20"]
TIMM_FLAGS = ["--model.pretrained=false", "--data.size=64", "--data.batch_size=8"]
HANDS_FLAGS = ["--data.per_class=4", "--data.val_size=6", "--data.test_per_class=2", "--data.package_size=20"]
HANDS_FLAGS += ["--trainer.val_check_interval=1"]


def write_imagenet(root):
    for seed, split in enumerate(("train", "val")):
        write_class_directories(root / split, [f"n0000000{index}" for index in range(6)], 12, seed=seed)


SWEEP_CASES = {
    "erasing/table1": (write_cifar, ["CIFAR-10", "ResNet-20", "erasing"], ["--data.batch_size=20"]),
    "erasing/table2": (write_imagenet, ["ResNet-34", "erasing"], TIMM_FLAGS),
    "erasing/table3": (write_cifar, ["mean"], SWIFT_FLAGS),
    "erasing/table4": (write_cifar, ["noise 0.1"], SWIFT_FLAGS),
    "erasing/table5": (write_cifar, ["erase"], SWIFT_FLAGS),
    "erasing/table6": (write_detection_dataset, ["VOC07", "ORE"], [*TIMM_FLAGS, "--model.arch=test_resnet"]),
    "erasing/table7": (write_reid_dataset, ["Market-1501", "TriNet R18", "erasing"], TIMM_FLAGS),
    "erasing/figure2": (write_cifar, ["r1 0.1"], SWIFT_FLAGS),
    "erasing/figure3": (write_cifar, ["erasing"], SWIFT_FLAGS),
    "packages/table3": (write_idx, ["MNIST", "both"], ["--data.val_size=20", "--trainer.val_check_interval=1"]),
    "packages/table4": (None, ["selection"], HANDS_FLAGS),
    "packages/figure5": (None, ["generation"], HANDS_FLAGS),
    "packages/figure6": (None, ["both"], HANDS_FLAGS),
}


@pytest.mark.parametrize("name", list_sweeps())
def test_builtin_sweep_parses_every_value_and_runs_one_cell(cli, tmp_path, name):
    grid = Grid.from_file(list_sweeps()[name], name)
    first_labels = grid.cells[0].labels
    single_axis_cells = [
        cell
        for cell in grid.cells
        if sum(label != first_label for label, first_label in zip(cell.labels, first_labels, strict=True)) <= 1
    ]
    # Each of the three parameters that Figure 2 varies passes through the paper's default settings.
    duplicate_count = 2 if name == "erasing/figure2" else 0
    assert (
        len({str(parse_fit_arguments(cell.flags).settings) for cell in single_axis_cells})
        == len(single_axis_cells) - duplicate_count
    )

    write_dataset, labels, flags = SWEEP_CASES[name]
    if write_dataset:
        write_dataset(tmp_path / "data")
    flags = [*flags, "--data.root", tmp_path / "data", "--trainer.max_steps=2", "--trainer.accelerator=cpu"]
    assert "Shortened" in cli("sweep", name, "--only", *labels, "--seeds", 1, *flags, "--out", tmp_path / "out").out
    rows = read_csv_rows(tmp_path / "out/table.csv")
    assert [row["metric"] for row in rows if 0 <= float(row["mean"]) <= 1] == grid.metrics
    assert all(row["paper"] for row in rows) or name == "erasing/figure2"
    expected_image_count = len(grid.metrics) + sum(map(bool, (grid.curve, grid.occlusion, grid.image_name)))
    assert (tmp_path / "out/report.html").read_text().count("<img") == expected_image_count
