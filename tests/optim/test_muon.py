import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from erasing_app.networks import build_network
from erasing_app.optim.muon import NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEP_COUNT, Muon, orthogonalize_matrices


def orthogonalize_with_svd(matrix):
    """Apply the Newton-Schulz polynomial to the singular values of `matrix`."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        values = sum(
            factor * values**power for factor, power in zip(NEWTON_SCHULZ_COEFFICIENTS, (1, 3, 5), strict=True)
        )
    return (left * values @ right).float()


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (1, 5)])
def test_orthogonalize_matrices_matches_svd(shape):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape)
    expected = torch.stack([orthogonalize_with_svd(matrix) for matrix in matrices])
    torch.testing.assert_close(orthogonalize_matrices(matrices), expected, atol=1e-4, rtol=0)
    assert (torch.linalg.svdvals(expected) - 1).abs().max() < 0.35


def test_muon_updates_hidden_matrices_and_adam_updates_others():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(8, 9), nn.Linear(9, 2)
    )
    reference = dict(copy.deepcopy(network).named_parameters())
    momenta = dict.fromkeys(["1.weight", "2.weight", "3.weight"], 0)
    adam = torch.optim.Adam(
        [parameter for name, parameter in reference.items() if name not in momenta], 0.01, (0.9, 0.99)
    )
    muon = Muon(network.parameters(), lr=0.1, aux_lr=0.01, momentum=0.8, weight_decay=0.5)
    for _ in range(3):
        for name, weight in network.named_parameters():
            weight.grad = reference[name].grad = torch.randn_like(weight)
            if name in momenta:
                momenta[name] = 0.8 * momenta[name] + weight.grad
                step = orthogonalize_with_svd((weight.grad + 0.8 * momenta[name]).flatten(1))
                reference[name].data.mul_(0.95).sub_(0.1 * step.view_as(weight))
        muon.step()
        adam.step()
    for name, weight in network.named_parameters():
        torch.testing.assert_close(weight, reference[name], rtol=0, atol=0.01 if name in momenta else 1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_muon_converges_and_resumes(device):
    torch.manual_seed(0)
    images = torch.randn(16, 1, 8, 8, device=device)
    labels = torch.arange(16, device=device) % 4

    def train_network(network, muon):
        for _ in range(10):
            muon.zero_grad()
            loss = F.cross_entropy(network(images), labels)
            loss.backward()
            muon.step()
        return loss.item()

    network = build_network("swift", 1, (8, 8), 4, width=16).to(device)
    muon = Muon(network.parameters())
    train_network(network, muon)
    network_copy = copy.deepcopy(network)
    resumed = Muon(network_copy.parameters())
    resumed.load_state_dict(copy.deepcopy(muon.state_dict()))
    loss = train_network(network, muon)
    assert loss < 0.1
    assert train_network(network_copy, resumed) == pytest.approx(loss, rel=0 if device == "cpu" else 0.1)
