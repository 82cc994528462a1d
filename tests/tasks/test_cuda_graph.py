import pytest
import torch
from lightning.pytorch import Callback

from erasing_app import Trained
from erasing_app.runs.directory import RunDirectory
from erasing_app.tasks import Task
from erasing_app.tasks.cuda_graph import CUDAGraphStep

SHORT_RUN_ARGS = ["-c", "fashion-mnist", "--data.batch_size=16", "--data.package_size=64", "--trainer.max_steps=30"]


class EagerStep(CUDAGraphStep):
    """A CPU substitute for the capture: it computes the gradients eagerly and inherits `assign_gradients`."""

    def __init__(self, network, compute_step_outputs):
        self.network = network
        self.compute_step_outputs = compute_step_outputs

    def __call__(self, batch):
        outputs = self.compute_step_outputs(batch)
        parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self._gradients = list(zip(parameters, torch.autograd.grad(outputs["loss"], parameters), strict=True))
        return {name: value.detach() for name, value in outputs.items()}


@pytest.fixture
def train(cli, tiny_mnist_root, tmp_path):
    """A function that trains a run and returns its parameters as one vector."""

    def train_parameters(name, *flags):
        # Without weight decay, only gradients change the parameters.
        common_flags = ["--model.lr=0.001", "--model.weight_decay=0", "--trainer.precision=32-true"]
        cli("fit", *SHORT_RUN_ARGS, *common_flags, *flags, "--data.root", tiny_mnist_root, "--run_dir", tmp_path / name)
        task = Trained(RunDirectory(tmp_path / name).last_checkpoint_path).task
        return torch.cat([parameter.detach().cpu().flatten() for parameter in task.parameters()])

    return train_parameters


def assert_similar_updates(actual, expected, initial):
    """Compare the updates of the parameters. Applying no gradient gives a relative error of 1."""
    assert (actual - expected).norm() < 0.25 * (expected - initial).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["resnet-20", "maxout"])
def test_cuda_graph_step_matches_eager_updates(train, arch):
    flags = ["-c", "with/selection", "--model.arch", arch]
    initial = train("initial", *flags, "--model.lr=0", "--trainer.max_steps=1")
    expected = train("eager", *flags, "--model.cuda_graph=false")
    assert_similar_updates(train("graph", *flags, "--model.cuda_graph=true"), expected, initial)


def test_backward_applies_gradients_of_graph_step(train, monkeypatch):
    flags = ["--model.arch=maxout", "--model.arch_options.kernels2=8", "--trainer.accelerator=cpu"]
    flags.append("--trainer.max_steps=3")
    initial = train("initial", *flags, "--model.lr=0")
    expected = train("eager", *flags)

    def install_step(task):
        task._graph_step = EagerStep(task.network, task.compute_step_outputs)

    monkeypatch.setattr(Task, "on_train_start", install_step)
    assert_similar_updates(train("graph", *flags), expected, initial)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], True),
        (["-c", "with/selection", "--model.arch=brisk"], True),
        (["--model.cuda_graph=false"], False),
        (["--model.arch=test_resnet"], False),
        (["--model.arch=test_resnet", "--model.cuda_graph=true"], True),
        (["--trainer.callbacks=lightning.pytorch.callbacks.LambdaCallback"], False),
        (["--trainer.detect_anomaly=true"], False),
    ],
)
def test_cuda_graph_is_default_only_for_builtin_code(cli, tiny_mnist_root, tmp_path, monkeypatch, flags, expected):
    decisions = []
    is_enabled = Task._is_cuda_graph_enabled

    def record_decision(task):
        decisions.append(is_enabled(task))
        return decisions[-1]

    monkeypatch.setattr(Task, "_is_cuda_graph_enabled", record_decision)
    cli("fit", *SHORT_RUN_ARGS, "--trainer.max_steps=2", *flags, "--data.root", tiny_mnist_root, "--run_dir", tmp_path)
    assert decisions == [expected]


class SynchronizationGuard(Callback):
    """Raise an error if steps 2 to 8 synchronize with the GPU."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.global_step < 9 else "default")


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_training_step_does_not_synchronize(cli, tiny_mnist_root, tmp_path, optimizer):
    flags = ["--trainer.max_steps=120", "--trainer.callbacks", f"{__name__}.SynchronizationGuard"]
    flags += ["--model.optimizer", optimizer, "--model.cuda_graph=true", "--trainer.enable_progress_bar=false"]
    try:
        cli("fit", *SHORT_RUN_ARGS, *flags, "--data.root", tiny_mnist_root, "--run_dir", tmp_path)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert RunDirectory(tmp_path).read_summary()["hardware"]["device"] == "cuda"
