import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.functional import cross_entropy

from erasing_app import HardSampleSelection, Packages
from erasing_app.callbacks.selection import compute_sample_losses
from erasing_app.errors import UserError
from erasing_app.structures.batch import Batch

IMAGES = torch.randint(256, (40, 1, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(40) % 3
pytestmark = pytest.mark.filterwarnings("ignore")


class RecordingModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
        self.trained_images = []
        self.losses_by_step = []

    def sample_losses(self, batch):
        torch.rand(1)
        return cross_entropy(self.network(batch.images / 255), batch.targets, reduction="none")

    def training_step(self, batch, index):
        self.trained_images += batch.images
        self.losses_by_step.append(compute_sample_losses(self, Batch(IMAGES, LABELS)))
        return self.sample_losses(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def fit_module(module, data, selection):
    trainer_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_steps=12, callbacks=[selection], **trainer_options).fit(module, data)


def test_selection_keeps_hardest_samples_under_current_weights():
    module = RecordingModule()
    fit_module(module, Packages(IMAGES, LABELS, batch_size=5, size=40), HardSampleSelection(share=0.25, skip=0.1))
    assert len(module.trained_images) == 60
    for step in range(0, 12, 2):
        expected = IMAGES[module.losses_by_step[step].argsort(descending=True)[4:14]]
        assert torch.equal(torch.stack(module.trained_images[5 * step :][:10]).unique(dim=0), expected.unique(dim=0))


def test_compute_sample_losses_preserves_statistics_modes_and_random_state():
    module = RecordingModule()
    module.network[2].eval()
    initial_state = {name: value.clone() for name, value in module.state_dict().items()}
    modes = [layer.training for layer in module.modules()]
    random_state = torch.get_rng_state()
    compute_sample_losses(module, Batch(IMAGES, LABELS))
    torch.testing.assert_close(module.state_dict(), initial_state, rtol=0, atol=0)
    assert [layer.training for layer in module.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)


def test_selection_rejects_data_loader():
    with pytest.raises(UserError, match="needs Packages"):
        fit_module(
            RecordingModule(),
            torch.utils.data.DataLoader(list(zip(IMAGES, LABELS, strict=True))),
            HardSampleSelection(),
        )


def test_compute_sample_losses_rejects_scalar_loss():
    module = RecordingModule()
    module.sample_losses = lambda batch: torch.zeros(())
    with pytest.raises(UserError, match="reduction='none'"):
        compute_sample_losses(module, Batch(IMAGES, LABELS))
