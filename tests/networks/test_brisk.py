import signal

import numpy as np
import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from scipy.fft import dctn

from erasing_app.networks import build_network
from erasing_app.networks.brisk import Whitening
from erasing_app.runs.checkpoint import read_checkpoint
from erasing_app.runs.directory import RunDirectory
from tests.helpers.dataset_writers import write_cifar
from tests.helpers.runs import assert_same_run


def test_whitening_filters_are_distinct_dct_components_with_both_signs():
    layer = Whitening(3)
    images = torch.randn(2, 3, 5, 6)
    spectra = np.abs(dctn(layer.filters[:16].numpy(), axes=(1, 2, 3), norm="ortho")).reshape(16, -1)
    assert (spectra > 1e-4).sum(1).tolist() == [1] * 16
    assert len(set(spectra.argmax(1))) == 16
    positive, negative = layer(images).chunk(2, 1)
    torch.testing.assert_close(positive - negative, torch.conv2d(images, layer.filters[:16], padding=1))


def test_whitening_equalizes_variances_of_natural_image():
    with get_sample_data("grace_hopper.jpg") as file:
        pixels = torch.from_numpy(np.array(Image.open(file).reduce(12))).permute(2, 0, 1)[None].float()
    filters = Whitening(3).filters
    stds = torch.conv2d((pixels - pixels.mean()) / pixels.std(), filters).std((0, 2, 3))
    unscaled_stds = stds / filters.flatten(1).norm(dim=1)
    assert stds.max() / stds.min() < unscaled_stds.max() / unscaled_stds.min() / 4


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (4, 8, 45)])
def test_build_brisk_supports_any_channel_count_and_size(shape):
    assert build_network("brisk", shape[0], shape[1:], 6, width=8)(torch.randn(2, *shape)).shape == (2, 6)


def test_cifar10_fast_preset_trains_resumes_and_exports(cli, tmp_path, run_at_step):
    fit_arguments = ["fit", "-c", "cifar10-fast", "--data.root", write_cifar(tmp_path / "data"), "--data.batch_size=20"]
    fit_arguments += [
        "--model.arch_options.width=16",
        "--trainer.max_epochs=8",
        "--trainer.accelerator=cpu",
        "--run_dir",
    ]
    cli(*fit_arguments, tmp_path / "uninterrupted")
    run = RunDirectory(tmp_path / "uninterrupted")
    assert run.read_summary()["test"]["error"] < 0.3
    muon_group, _ = read_checkpoint(run.last_checkpoint_path)["optimizer_states"][0]["param_groups"]
    assert len(muon_group["params"]) == 6
    cli("export", "--ckpt_path", run.path, "--out", tmp_path / "model.pt2")

    run_at_step(18, lambda: signal.raise_signal(signal.SIGTERM))
    cli(*fit_arguments, tmp_path / "resumed", status=128 + signal.SIGTERM)
    cli(*fit_arguments, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
