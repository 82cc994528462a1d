import logging
import signal

import pytest
import timm
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils import parameters_to_vector

from erasing_app.errors import UserError
from erasing_app.networks.timm_models import TimmModel, get_pretrained_classes
from erasing_app.runs.checkpoint import read_checkpoint
from erasing_app.structures.batch import Batch
from erasing_app.structures.spec import Spec
from erasing_app.tasks import Classification, Segmentation
from erasing_app.tasks.base import STARTED_AS_FORMAT_1
from tests.helpers.annotation_writers import write_reid_dataset
from tests.helpers.dataset_writers import write_class_directories

CLASSES = ("ant", "bee", "cat")
FIT_ARGS = ["fit", "-c", "folder", "--data.size=32", "--data.num_workers=0", "--trainer.accelerator=cpu"]
FIT_ARGS += ["--model.arch=test_resnet", "--data.batch_size=4", "--trainer.max_steps=2", "--trainer.precision=32-true"]
TRAINER_OPTIONS = {
    "enable_model_summary": False,
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
}


@pytest.fixture(scope="module")
def image_root(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("images"), CLASSES, 30)


@pytest.fixture
def fit(cli, image_root, tmp_path):
    def run_fit(*flags, status=0):
        return cli(*FIT_ARGS, "--data.root", image_root, "--run_dir", tmp_path / "run", *flags, status=status)

    return run_fit


def create_spec(classes=CLASSES):
    return Spec(classes=classes, channels=3, size=(32, 32), mean=(0.5,) * 3, std=(0.25,) * 3)


def create_batch(sample_count=2):
    images = torch.randint(256, (sample_count, 3, 32, 32), dtype=torch.uint8)
    return Batch(images.contiguous(memory_format=torch.channels_last), torch.arange(sample_count))


def save_weights(directory, arch="test_resnet", **arguments):
    torch.manual_seed(0)
    state = timm.create_model(arch, **arguments).state_dict()
    for tensor in state.values():
        if tensor.is_floating_point() and not tensor.any():
            tensor.normal_(std=0.02)
    torch.save(state, directory / "custom.pth")
    return directory / "custom.pth"


@pytest.mark.parametrize("arch", ["levit_128s", "repvit_m0_9", "mobileone_s0"])
def test_load_initial_weights_lets_gradients_reach_first_layer(arch, tmp_path):
    task = Classification(spec=create_spec(), arch=arch, weights=save_weights(tmp_path, arch))
    task.load_initial_weights()
    batch = create_batch()
    assert not task(batch.images).any()
    optimizer = torch.optim.SGD(task.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        task.compute_step_outputs(batch)["loss"].backward()
        optimizer.step()
    assert next(task.parameters()).grad.any()


def test_classification_rejects_encoder_without_head():
    with torch.device("meta"), pytest.raises(UserError, match="qwen3_vit_88m_enc is an encoder"):
        Classification(spec=create_spec(), arch="qwen3_vit_88m_enc")


def test_load_initial_weights_rejects_weights_of_another_input_size(tmp_path):
    weights_path = save_weights(tmp_path, "gmlp_ti16_224", img_size=16)
    with pytest.raises(UserError, match=r"at --data\.size \[32, 32\]"):
        Classification(spec=create_spec(), arch="gmlp_ti16_224", weights=weights_path).load_initial_weights()


def test_fit_keeps_head_rows_by_class_name(fit, tmp_path):
    weights_path = save_weights(tmp_path, num_classes=3)
    (tmp_path / "classes.txt").write_bytes("cat\r\ndog\r\nant\r\n".encode("utf-8-sig"))
    flags = ["--model.weights", weights_path, "--model.weights_classes", tmp_path / "classes.txt", "--model.lr=0"]
    assert "The head was kept for 2 of 3 classes" in fit(*flags).out
    source = torch.load(weights_path)["fc.weight"]
    actual = read_checkpoint(tmp_path / "run/last.ckpt")["state_dict"]["network.1.model.fc.weight"]
    assert torch.equal(actual, torch.stack([source[2], torch.zeros_like(source[0]), source[0]]))


@pytest.mark.parametrize(
    ("source_class_count", "class_count", "expected"),
    [(3, 3, "--model.weights_classes"), (1000, 1000, "replaced"), (5, 1000, "replaced"), (0, 1000, "no head")],
)
def test_load_initial_weights_replaces_head_without_class_names(tmp_path, source_class_count, class_count, expected):
    weights_path = save_weights(tmp_path, num_classes=source_class_count)
    task = Classification(
        spec=create_spec(tuple(map(str, range(class_count)))), arch="test_resnet", weights=weights_path
    )
    (line,) = task.load_initial_weights()
    assert expected in line
    model = task.network[1].model
    assert not model.fc.weight.any()
    assert torch.equal(model.conv1[0].weight, torch.load(weights_path)["conv1.0.weight"])


def test_load_initial_weights_keeps_published_head_only_for_its_classes(tmp_path, monkeypatch):
    source = torch.load(save_weights(tmp_path))
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *args, **kwargs: dict(source))
    imagenet_classes = get_pretrained_classes("test_resnet")
    for classes, expected in [
        (imagenet_classes, source["fc.weight"]),
        ((imagenet_classes[7], imagenet_classes[2]), source["fc.weight"][[7, 2]]),
        (tuple(map(str, range(1000))), torch.zeros_like(source["fc.weight"])),
    ]:
        task = Classification(spec=create_spec(classes), arch="test_resnet", pretrained=True)
        (line,) = task.load_initial_weights()
        assert ("head was kept" in line) == expected.any()
        assert torch.equal(task.network[1].model.fc.weight, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ant\nbee", "lists 2 classes, but the head .* has 3 outputs"),
        ("ant\nbee\nant", "'ant' 2 times"),
        ("ant\n\nbee", "one class name on each line"),
        ("Ant\nBee\nCat", "No class in --model.weights_classes"),
    ],
)
def test_load_initial_weights_rejects_invalid_class_names(tmp_path, text, message):
    (tmp_path / "classes.txt").write_text(text)
    arguments = {"weights": save_weights(tmp_path, num_classes=3), "weights_classes": tmp_path / "classes.txt"}
    with pytest.raises(UserError, match=message):
        Classification(spec=create_spec(), arch="test_resnet", **arguments).load_initial_weights()


def test_load_initial_weights_leaves_timm_logger_unchanged(tmp_path, caplog):
    task = Segmentation(
        spec=create_spec(), arch="test_efficientnet", weights=save_weights(tmp_path, "test_efficientnet")
    )
    assert "only the backbone" in task.load_initial_weights()[0]
    logger = logging.getLogger("timm.models._builder")
    assert (logger.level, logger.filters, caplog.messages) == (logging.NOTSET, [], [])


@pytest.mark.parametrize("started_as_format_1", [False, True])
def test_fit_resumes_with_its_frozen_parameters(fit, tmp_path, run_at_step, monkeypatch, started_as_format_1):
    weights_path = save_weights(tmp_path, "test_vit", img_size=32)
    flags = ["--model.arch=test_vit", "--model.weights", weights_path, "--trainer.max_steps=4"]
    with monkeypatch.context() as patch:
        if started_as_format_1:
            patch.setattr(TimmModel, "freeze_layers", TimmModel.freeze_layers_by_declaration_order)
            patch.delattr("erasing_app.tasks.base.Task.on_save_checkpoint")
        run_at_step(1, lambda: signal.raise_signal(signal.SIGTERM))
        fit(*flags, status=143)
    assert (STARTED_AS_FORMAT_1 in read_checkpoint(tmp_path / "run/last.ckpt")) != started_as_format_1
    run_at_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    fit(*flags, status=143)
    assert ("the first 2 of 6 blocks" in fit(*flags).out) != started_as_format_1
    actual = read_checkpoint(tmp_path / "run/last.ckpt")["state_dict"]["network.1.model.blocks.0.attn.qkv.weight"]
    assert torch.equal(actual, torch.load(weights_path)["blocks.0.attn.qkv.weight"]) != started_as_format_1


@pytest.mark.parametrize("uses_scaler", [False, True])
def test_optimizer_clips_gradients_in_mixed_precision(uses_scaler):
    torch.manual_seed(0)
    task = Classification(spec=create_spec(), lr=1.0, momentum=0.0, weight_decay=0.0, schedule="constant")
    before = parameters_to_vector(parameter.contiguous() for parameter in task.parameters())
    precision = MixedPrecision("bf16-mixed", "cpu")
    # Lightning scales gradients only for float16, which it offers only on a GPU.
    precision.scaler = torch.amp.GradScaler("cpu") if uses_scaler else None
    trainer = Trainer(max_steps=1, limit_val_batches=0, gradient_clip_val=0.01, plugins=precision, **TRAINER_OPTIONS)
    trainer.fit(task, iter([create_batch()]))
    after = parameters_to_vector(parameter.contiguous() for parameter in task.parameters())
    assert (after - before).norm().item() == pytest.approx(0.01, rel=0.01)


def test_fit_clips_gradients_in_bfloat16(fit, tmp_path):
    fit("--model.pretrained=false", "--trainer.precision=bf16-mixed", "--trainer.gradient_clip_val=0.001")
    moments = read_checkpoint(tmp_path / "run/last.ckpt")["optimizer_states"][0]["state"].values()
    assert 0 < torch.cat([moment["exp_avg"].flatten() for moment in moments]).norm() < 0.001


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.batch_size=1"], "Raise --data.batch_size"),
        (["--trainer.accumulate_grad_batches=4"], "Raise --data.batch_size"),
        (["--model.arch=test_convnext", "--data.size=16"], "cannot process images of 16x16"),
    ],
)
def test_fit_rejects_batch_that_cannot_train(fit, tmp_path, flags, message):
    assert message in fit("--model.pretrained=false", *flags, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("arch", "freeze"), [("resnet-20", 0), ("test_convnext", 0), ("test_resnet", 32)])
def test_check_training_accepts_one_image_and_changes_nothing(arch, freeze):
    task = Classification(spec=create_spec(), arch=arch, pretrained=True, freeze=freeze)
    trainer = Trainer(**TRAINER_OPTIONS)
    batch = create_batch(1)
    state = {name: tensor.clone() for name, tensor in task.state_dict().items()}
    random_state = torch.get_rng_state()
    task.check_training(trainer, batch)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(dict(task.state_dict()), state, rtol=0, atol=0)
    assert task.compute_step_outputs(batch)["loss"].isfinite()


def test_fit_rejects_triplet_loss_with_gradient_accumulation(cli, tmp_path):
    flags = ["--model.arch=test_resnet", "--model.pretrained=false", "--model.last_stride=2", "--data.batch_size=16"]
    flags += ["--data.root", write_reid_dataset(tmp_path / "people"), "--run_dir", tmp_path / "run"]
    error = cli("fit", "-c", "market1501-fast", *flags, "--trainer.accumulate_grad_batches=2", status=2).err
    assert "--trainer.accumulate_grad_batches 2" in error
    assert not (tmp_path / "run").exists()
