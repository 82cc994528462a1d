import pytest
import torch
import torch.distributed as dist
from torch import nn

from erasing_app.engine import ErasingAppCLI
from erasing_app.engine.sync_batch_norm import FusedSyncBatchNorm
from erasing_app.networks import build_network
from tests.helpers.processes import SERVER


@pytest.mark.parametrize("name", ["resnet-20", "swift", "mobilenetv3_small_050"])
def test_apply_routes_every_layer_through_sync_batch_norm_and_keeps_outputs(name, monkeypatch):
    network = build_network(name, 3, (32, 32), 5)
    images = torch.randn(8, 3, 32, 32).to(memory_format=torch.channels_last)
    layer_classes = [*map(type, network.modules())]
    expected = network(images)
    synchronized_layers = []
    forward = nn.SyncBatchNorm.forward
    monkeypatch.setattr(
        nn.SyncBatchNorm, "forward", lambda layer, x: synchronized_layers.append(layer) or forward(layer, x)
    )
    torch.testing.assert_close(FusedSyncBatchNorm().apply(network)(images), expected, atol=1e-3, rtol=0)
    assert len(synchronized_layers) == sum(issubclass(layer_class, nn.BatchNorm2d) for layer_class in layer_classes)
    assert [*map(type, FusedSyncBatchNorm().revert(network).modules())] == layer_classes


def create_network_and_images():
    torch.manual_seed(0)
    network = build_network("resnet-20", 3, (16, 16), 5)
    images = torch.randn(8, 3, 16, 16)
    images[4:] += 3
    return network, images.to(memory_format=torch.channels_last)


def compute_synchronized_output(rank, directory):
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    network, images = create_network_and_images()
    output = FusedSyncBatchNorm().apply(network.cuda())(images.chunk(2)[rank].cuda())
    torch.save(output.detach().cpu(), directory / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.gpu  # PyTorch synchronizes batch statistics only on a GPU
def test_two_processes_normalize_with_statistics_of_full_batch(tmp_path):
    processes = [SERVER.Process(target=compute_synchronized_output, args=(rank, tmp_path)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    network, images = create_network_and_images()
    actual = torch.cat([torch.load(tmp_path / f"{rank}.pt") for rank in range(2)])
    torch.testing.assert_close(actual, network(images), atol=0.02, rtol=0)
    assert not torch.allclose(actual[:4], network(images[:4]), atol=0.02, rtol=0)


def test_sync_batchnorm_flag_selects_fused_plugin():
    flags = "--trainer.sync_batchnorm=true", "--trainer.strategy=ddp", "--trainer.accelerator=cpu"
    cli = ErasingAppCLI("fit", "", ["-c", "mnist-fast", *flags], lambda parser: None)
    assert isinstance(cli.create_trainer().strategy._layer_sync, FusedSyncBatchNorm)
