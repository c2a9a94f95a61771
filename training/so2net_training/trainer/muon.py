"""Muon (Jordan et al., 2024): momentum SGD with an orthogonalized update for each matrix.

`torch.optim.Muon` cannot replace it. That passes the learning rate as the scalar `alpha` of `add_`, which reads a
tensor on the host, so a CUDA graph cannot capture a schedule. It also always iterates in bfloat16, which many CPUs
emulate.
"""

from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
WEIGHT_DECAY = 0.02


class Muon(torch.optim.Optimizer):
    """For parameters that are matrices. `learning_rate` is a tensor on their device, which is updated in place."""

    def __init__(self, matrices: list[nn.Parameter], learning_rate: Tensor) -> None:
        super().__init__(matrices, {"lr": learning_rate})
        for matrix in matrices:
            self.state[matrix]["momentum"] = torch.zeros_like(matrix)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
            matrix -= group["lr"] * (
                _orthogonalize_matrix(matrix.grad.lerp(momentum, MOMENTUM)) + WEIGHT_DECAY * matrix
            )


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1, by Newton–Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
