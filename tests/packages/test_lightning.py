"""`Packages` in a user's LightningModule."""

import weakref

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from erasing_app import Flip, Generation, HardSampleSelection, Packages, RandomErasing
from erasing_app.callbacks.progress_bar import TrainingProgressBar
from erasing_app.callbacks.training_monitor import TrainingMonitor
from erasing_app.errors import UserError

IMAGES = torch.randint(256, (24, 1, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Linear(64, 2)
        self.criterion = torch.nn.CrossEntropyLoss(reduction="none")
        self.batches = []

    def train_dataloader(self):
        return Packages(IMAGES, torch.arange(24) % 2, batch_size=8, size=32, generation=Generation())

    def sample_losses(self, batch):
        return self.criterion(self.head(batch.images.flatten(1) / 255), batch.targets)

    def training_step(self, batch):
        self.batches.append(batch.images.numpy().tobytes())
        return self.sample_losses(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_classifier(callbacks, ckpt_path=None, **options):
    model = Classifier()
    defaults = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_steps=12, accelerator="cpu", logger=False, callbacks=callbacks, **defaults | options)
    trainer.fit(model, ckpt_path=ckpt_path)
    return model.batches


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("callback_classes", [[], [HardSampleSelection]])
@pytest.mark.parametrize("interval", [{"every_n_train_steps": 4}, {"every_n_epochs": 2}])
@pytest.mark.parametrize("epoch_length", [2, 3])
def test_packages_continue_the_stream_after_reload_and_resume(callback_classes, interval, epoch_length, tmp_path):
    def create_callbacks():
        return [callback_class() for callback_class in callback_classes]

    expected = fit_classifier(create_callbacks())
    checkpoints = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **interval)
    options = {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": epoch_length}
    actual = fit_classifier([*create_callbacks(), checkpoints], enable_checkpointing=True, **options)
    assert len(set(actual)) == 12
    assert actual == expected
    step = 4 if "every_n_train_steps" in interval else 2 * epoch_length
    assert fit_classifier(create_callbacks(), tmp_path / f"step={step}.ckpt", **options) == expected[step:]


def test_packages_are_freed_without_garbage_collection():
    packages = Classifier().train_dataloader()
    list(packages)
    reference = weakref.ref(packages)
    del packages
    assert reference() is None


@pytest.mark.filterwarnings("ignore")
def test_progress_bar_accepts_a_module_with_a_criterion_attribute(capsys):
    monitor = TrainingMonitor()
    fit_classifier([monitor, TrainingProgressBar(monitor, 8)], enable_progress_bar=True)
    assert "step 12/12" in capsys.readouterr().out


@pytest.mark.parametrize("channel_count", [1, 2])
def test_packages_transform_masks_with_a_channel_axis(channel_count):
    batch = next(iter(Packages(IMAGES, IMAGES.repeat(1, channel_count, 1, 1), geometry={"flip": Flip()})))
    assert batch.targets.shape == (10, channel_count, 8, 8)
    assert (batch.images == batch.targets).all()


@pytest.mark.parametrize("shape", [(24, 8, 8, 1), (24, 4, 4), (24, 5, 2)])
def test_packages_reject_masks_of_another_size(shape):
    with pytest.raises(UserError, match="Masks must have shape"):
        Packages(IMAGES, torch.zeros(shape), geometry={"flip": Flip()})


@pytest.mark.parametrize(
    ("shape", "target_type"), [((24,), None), ((24, 3), None), ((24, 8, 8), "values"), ((24, 5, 6), "values")]
)
def test_packages_leave_values_unchanged(shape, target_type):
    targets = torch.rand(shape)
    transforms = {"generation": Generation(), "geometry": {"flip": Flip(1)}, "erasing": RandomErasing(1)}
    loader = Packages(IMAGES, targets, target_type=target_type, batch_size=24, size=24, **transforms)
    _, indices = next(iter(Packages(IMAGES, torch.arange(24), batch_size=24, size=24)))
    batch = next(iter(loader))
    assert torch.equal(batch.targets, targets[indices])
    assert not torch.equal(batch.images, IMAGES[indices])


@pytest.mark.filterwarnings("ignore")
def test_trainer_converts_a_batch_and_infers_its_size():
    class Regressor(Classifier):
        def training_step(self, batch):
            images, targets = batch
            loss = (self.head(images.flatten(1).to(targets))[:, 0] - targets).abs().mean()
            self.log("loss", loss, on_epoch=True)
            self.batches.append(batch)
            return loss

    model = Regressor()
    trainer = Trainer(max_steps=1, accelerator="cpu", precision="64-true", logger=False, enable_checkpointing=False)
    trainer.fit(model, Packages(IMAGES, torch.rand(24)))
    assert model.batches[0].targets.dtype == torch.float64
    assert "loss_epoch" in trainer.callback_metrics
