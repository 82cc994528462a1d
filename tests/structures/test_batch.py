import pytest
import torch
from lightning.fabric.utilities import move_data_to_device

from erasing_app.structures.batch import Batch, concatenate_batches

BATCH = Batch(torch.rand(5, 3, 4, 4), torch.rand(5, 2, 6), torch.arange(20).view(5, 4), indices=torch.arange(5))


def test_batch_unpacks_as_images_and_targets():
    images, targets = BATCH
    assert images is BATCH[0] is BATCH.images
    assert targets is BATCH[1] is BATCH.targets


def test_lightning_transfers_every_field_of_a_batch():
    transferred = move_data_to_device(BATCH, "meta")
    assert [tensor.device.type for tensor in transferred.tensors] == ["meta"] * 4
    assert transferred.original_sizes is None


def test_concatenate_batches_inverts_split():
    parts = BATCH.split(2)
    assert [part.indices.tolist() for part in parts] == [[0, 1], [2, 3], [4]]
    torch.testing.assert_close(concatenate_batches(parts).tensors, BATCH.tensors)


@pytest.mark.gpu
def test_data_loader_pins_every_field_of_a_batch():
    (pinned,) = torch.utils.data.DataLoader([BATCH], batch_size=None, pin_memory=True)
    assert [tensor.is_pinned() for tensor in pinned.tensors] == [True] * 4
