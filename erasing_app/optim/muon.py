"""Muon (Jordan et al. 2024): orthogonalized momentum updates for hidden matrices, and Adam for other parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# A quintic polynomial that moves every singular value close to 1 in few steps, without converging exactly.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 3


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return `matrices` (B, rows, columns) with singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@cache
def select_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` multiplies it natively, else float32. The iteration is approximate either way."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float32
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def permute_weight_to_channels_last(weight: Tensor) -> Tensor:
    """Return a view of `weight` with its input channels last, which a channels-last tensor flattens without a copy."""
    return weight.movedim(1, -1)


class Muon(torch.optim.Optimizer):
    """Muon on the hidden convolutions and linear layers; Adam on the first and last of them, and on all vectors.

    Args:
        parameters: All parameters, in the network's order.
        lr: Muon's learning rate.
        aux_lr: Adam's learning rate.
        momentum: Muon's Nesterov momentum.
        weight_decay: Decoupled decay of the hidden matrices: each step shrinks them by `lr * weight_decay`.
        whitened: Whether the inputs of the first layer are whitened, in which case Muon updates it too.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 0.05,
        aux_lr: float = 0.01,
        momentum: float = 0.8,
        weight_decay: float = 0.0,
        whitened: bool = False,
    ) -> None:
        all_parameters = list(parameters)
        matrices = [parameter for parameter in all_parameters if parameter.ndim >= 2]
        hidden_matrices = matrices[:-1] if whitened else matrices[1:-1]
        adam_parameters = [
            parameter for parameter in all_parameters if not any(parameter is matrix for matrix in hidden_matrices)
        ]
        groups = [
            {"params": hidden_matrices, "lr": lr, "muon": True, "momentum": momentum, "weight_decay": weight_decay},
            {"params": adam_parameters, "lr": aux_lr, "muon": False, "fused": True},
        ]
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                apply_update = self._apply_muon_update if group["muon"] else self._apply_adam_update
                apply_update(parameters, [parameter.grad for parameter in parameters], group)
        return loss

    def _get_file_state(
        self, name: str, parameters: list[Tensor], initialize: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Return the state tensor `name` of each parameter, which `initialize` creates on first use."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = initialize(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _apply_muon_update(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        momenta = self._get_file_state("momentum", parameters, torch.zeros_like)
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        updates = torch._foreach_lerp(gradients, momenta, group["momentum"])
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        pairs_by_shape = defaultdict(list)
        for weight, update in zip(parameters, updates, strict=True):
            pairs_by_shape[weight.shape].append(
                (permute_weight_to_channels_last(weight), permute_weight_to_channels_last(update))
            )
        for pairs in pairs_by_shape.values():
            stacked_updates = torch.stack([update for _, update in pairs])
            matrices = stacked_updates.flatten(2).to(select_compute_dtype(stacked_updates.device))
            torch.mul(orthogonalize_matrices(matrices).reshape(stacked_updates.shape), group["lr"], out=stacked_updates)
            torch._foreach_sub_([weight for weight, _ in pairs], stacked_updates.unbind())

    def _apply_adam_update(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        adamw(
            parameters,
            gradients,
            self._get_file_state("exp_avg", parameters, torch.zeros_like),
            self._get_file_state("exp_avg_sq", parameters, torch.zeros_like),
            [],
            self._get_file_state("step", parameters, lambda parameter: torch.zeros((), device=parameter.device)),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=group["lr"],
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
