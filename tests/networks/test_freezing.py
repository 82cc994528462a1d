import pytest
import torch

from erasing_app.networks.timm_models import TimmModel

COAT_STAGE_PARTS = ("cls_token", "patch_embed", "cpe", "crpe", "serial_blocks")


def create_network(arch, **arguments):
    with torch.device("meta"):
        return TimmModel(arch, 3, (224, 224), **arguments or {"num_classes": 3})


def get_frozen_names(network):
    return {name for name, parameter in network.model.named_parameters() if not parameter.requires_grad}


@pytest.mark.parametrize(
    ("arch", "stride", "prefixes"),
    [
        ("resnet18", 8, ("conv1", "bn1", "layer1", "layer2")),
        ("mobilenetv3_large_100", 8, ("conv_stem", "bn1", "blocks.0", "blocks.1", "blocks.2")),
        ("test_vit", 16, ("cls_token", "pos_embed", "patch_embed", "blocks.0", "blocks.1", "blocks.2")),
        ("convmixer_1024_20_ks9_p14", 8, ("stem", *(f"blocks.{index}." for index in range(5)))),
        ("coat_tiny", 8, tuple(f"{name}{index}" for name in COAT_STAGE_PARTS for index in (1, 2))),
        ("levit_128s", 8, ("stem",)),
        ("twins_svt_small", 4, ("patch_embeds.0", "blocks.0", "pos_block.0")),
    ],
)
def test_freeze_selects_the_layers_that_run_first(arch, stride, prefixes):
    network = create_network(arch)
    network.freeze_layers(stride)
    expected = {name for name, _ in network.model.named_parameters() if name.startswith(prefixes)}
    assert get_frozen_names(network) == expected
    for name, layer in network.train().model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            assert layer.training == (f"{name}.weight" not in expected)


@pytest.mark.parametrize(
    ("arch", "frozen_name", "trainable_name"),
    [
        ("test_vit", "model.blocks.1.mlp.fc2.weight", "model.blocks.2.norm1.weight"),
        ("legacy_xception", "body.block2.skip.weight", "body.block4.rep.1.conv1.weight"),
    ],
)
def test_freeze_applies_to_a_wrapped_feature_extractor(arch, frozen_name, trainable_name):
    network = create_network(arch, features_only=True)
    network.freeze_layers(8)
    assert not network.model.get_parameter(frozen_name).requires_grad
    assert network.model.get_parameter(trainable_name).requires_grad


def test_freeze_leaves_the_random_state_unchanged():
    network = create_network("test_convnext")
    state = torch.get_rng_state()
    with torch.inference_mode():
        network.freeze_layers(4)
    assert "stem.0.weight" in get_frozen_names(network)
    assert torch.equal(torch.get_rng_state(), state)
