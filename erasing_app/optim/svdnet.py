"""SVDNet's restraint and relaxation iterations (Sun et al. 2017): orthogonalize a layer, freeze it, unfreeze it."""

import torch
from torch import Tensor

ITERATION_COUNT = 7
# Durations in thousands of the paper's steps. A run of another length keeps their proportions.
INITIAL_DURATION = 25
PHASE_DURATION = 8


def compute_svdnet_frozen_step_ranges(step_count: int) -> list[range]:
    """Return the ranges of steps in which the layer is frozen. It is orthogonalized at the start of each."""
    scale = step_count / (INITIAL_DURATION + 2 * ITERATION_COUNT * PHASE_DURATION)
    starts = [INITIAL_DURATION + 2 * PHASE_DURATION * index for index in range(ITERATION_COUNT)]
    return [range(max(1, round(start * scale)), round((start + PHASE_DURATION) * scale)) for start in starts]


def orthogonalize_weight(weight: Tensor) -> Tensor:
    """Return `weight` (outputs, inputs), the transpose of the paper's W = USV', with W replaced by US.

    Each new vector gets the row index and the sign of the most similar old one, which minimizes the change to the
    inputs of the following layers.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import, and every command imports this module.

    old_weight = weight.detach().cpu().double()
    u, s, _ = torch.linalg.svd(old_weight.T, full_matrices=False)
    similarity = torch.nn.functional.normalize(old_weight) @ u
    assignment = linear_sum_assignment(similarity.abs().numpy(), maximize=True)
    rows, columns = map(torch.from_numpy, assignment)
    new_weight = torch.zeros_like(old_weight)
    new_weight[rows] = (u * s).T[columns] * torch.where(similarity[rows, columns] < 0, -1, 1)[:, None]
    return new_weight.to(weight)
