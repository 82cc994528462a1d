import copy

import pytest
import torch
import torch.nn.functional as F

from benchmarks.usual import build_resnet20
from erasing_app.errors import UserError
from erasing_app.networks import build_network

PUBLISHED_PARAMETER_COUNTS = {
    "resnet-20": 272_474,
    "resnet-32": 466_906,
    "resnet-44": 684_058,
    "resnet-56": 869_530,
    "resnet-110": 1_704_154,
    "preact-resnet-18": 11_172_170,
    "wrn-28-10": 36_479_194,
    "resnext-29-8x64": 34_426_698,
}


def compute_loss_and_gradient(network, images, labels):
    loss = F.cross_entropy(network(images), labels)
    return loss, torch.cat(
        [parameter_gradient.flatten() for parameter_gradient in torch.autograd.grad(loss, list(network.parameters()))]
    )


@pytest.mark.parametrize(("name", "parameter_count"), PUBLISHED_PARAMETER_COUNTS.items())
def test_build_network_matches_published_parameter_counts(name, parameter_count):
    with torch.device("meta"):
        network = build_network(name, 3, (32, 32), 10)
        assert network(torch.empty(2, 3, 32, 32)).shape == (2, 10)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameter_count


def test_resnet_20_matches_reference_implementation():
    torch.manual_seed(0)
    actual_network = build_network("resnet-20", 1, (12, 12), 10)
    reference_network = build_resnet20()
    for tensor, reference_tensor in zip(
        actual_network.state_dict().values(), reference_network.state_dict().values(), strict=True
    ):
        tensor.copy_(reference_tensor)
    images = torch.randn(16, 1, 12, 12)
    labels = torch.randint(10, (16,))
    expected_loss, expected_gradient = compute_loss_and_gradient(
        copy.deepcopy(reference_network).double(), images.double(), labels
    )
    actual_loss, actual_gradient = compute_loss_and_gradient(actual_network, images, labels)
    assert actual_loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert (actual_gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()
    with torch.autocast("cpu"):
        actual_error, reference_error = (
            (compute_loss_and_gradient(network, images, labels)[1] - expected_gradient).norm()
            for network in (actual_network, reference_network)
        )
    assert actual_error < 1.2 * reference_error


@torch.no_grad()
def test_swift_logits_are_equal_for_single_batched_and_exported_inference():
    network = build_network("swift", 1, (37, 30), 10, mirror=True, trim=1).eval()
    images = torch.randn(7, 1, 37, 30)
    exported = torch.export.export(network, (images,))
    assert {node.target.namespace for node in exported.graph.nodes if node.op == "call_function"} == {"aten"}
    expected = copy.deepcopy(network).double()(images.double()).float()
    for logits in (network(images), torch.cat([network(image[None]) for image in images]), exported.module()(images)):
        assert (logits - expected).norm() < 1e-5 * expected.norm()


@torch.no_grad()
def test_swift_mirror_averages_flipped_logits_only_in_evaluation():
    plain, flip_averaged = (build_network("swift", 1, (12, 12), 10, mirror=mirror) for mirror in (False, True))
    flip_averaged.load_state_dict(plain.state_dict())
    images = torch.randn(4, 1, 12, 12)
    assert torch.equal(flip_averaged(images), plain(images))
    torch.testing.assert_close(flip_averaged.eval()(images), (plain.eval()(images) + plain(images.flip(3))) / 2)


@pytest.mark.parametrize("size", [(28, 28), (32, 32), (40, 27), (96, 96)])
@pytest.mark.parametrize("options", [{}, {"fine": True, "flat": True}, {"flat": True, "stages": 3, "trim": 2}])
def test_build_swift_supports_any_size(size, options):
    assert build_network("swift", 3, size, 6, width=8, **options)(torch.randn(2, 3, *size)).shape == (2, 6)


@pytest.mark.parametrize(
    ("name", "size", "options", "message"),
    [
        ("resnet20", 32, {}, "Did you mean 'resnet-20'"),
        ("resnet-20", 32, {"width": 2}, "takes no options"),
        ("swift", 32, {"widht": 2}, "Did you mean 'width'"),
        ("swift", 32, {"width": "wide"}, "such as 32"),
        ("swift", 32, {"width": 0}, "width >= 1.*got width=0"),
        ("swift", 4, {}, "8x8 or more"),
    ],
)
def test_build_network_rejects_invalid_arguments(name, size, options, message):
    with pytest.raises(UserError, match=message):
        build_network(name, 1, (size, size), 10, **options)
