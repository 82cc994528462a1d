import pytest
import torch

from erasing_app.datamodules import DataModule, Splits
from erasing_app.errors import UserError
from erasing_app.packages.samples import Arrays

IMAGES = torch.zeros(10, 1, 8, 6, dtype=torch.uint8)


class ValueDataModule(DataModule):
    """Targets that have the shape of masks."""

    def load(self):
        dataset = Arrays(IMAGES, torch.rand(10, 8, 6), "values")
        return Splits(dataset, None, dataset, ("value",))


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((10,), torch.int64, "labels"),
        ((10,), torch.float32, "values"),
        ((10, 3), torch.float32, "values"),
        ((10, 3), torch.int64, "people"),
        ((10, 8, 6), torch.uint8, "masks"),
        ((10, 8, 6), torch.float32, "masks"),
        ((10, 5, 6), torch.float32, "boxes"),
    ],
)
def test_arrays_infer_the_target_type(shape, dtype, expected):
    assert Arrays(IMAGES, torch.zeros(shape, dtype=dtype)).target_type == expected


def test_arrays_reject_an_unknown_target_type():
    with pytest.raises(UserError, match=r"target_type must be one of labels, .* got 'numbers'"):
        Arrays(IMAGES, torch.zeros(10), "numbers")


def test_declared_target_type_survives_hold_out_and_transfer():
    splits = ValueDataModule(val_size=2).splits
    assert splits.val.target_type == "values"
    assert splits.train.to(torch.device("meta")).target_type == "values"


def test_label_noise_rejects_other_target_types():
    with pytest.raises(UserError, match="this data has values"):
        ValueDataModule(label_noise=0.5).format_summary()
