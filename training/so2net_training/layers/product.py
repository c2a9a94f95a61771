"""The tensor nonlinearity (the paper's §2.2.1), in factored form and as the paper writes it."""

import torch
from torch import Tensor, nn

from so2net_training.layers.group import Group
from so2net_training.layers.linear import EquivariantLinear


class ChannelSquare(nn.Module):
    """The tensor product of each channel with itself, truncated to the group's types.

    Types add under the product, which makes it a convolution of coefficients: the pointwise square of their signal.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.synthesis = nn.Buffer(group.create_synthesis_matrix(group.grid), persistent=False)
        self.analysis = nn.Buffer(group.create_analysis_matrix(group.grid), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        types, width = features.shape[:2]
        signal = self.synthesis @ features.reshape(2 * types, -1)  # [points, channels * batch]
        return (self.analysis @ (signal * signal)).reshape(types, width, -1)


class TensorNonlinearity(nn.Module):
    """A linear map of v ⊗ v, factored as `mix(p(v)²)`, where p is linear and has `products` channels.

    Any product is a difference of squares, so with enough channels this spans every linear map of v ⊗ v.
    """

    def __init__(self, group: Group, inputs: int, products: int, outputs: int, *, gain: float = 1.0) -> None:
        super().__init__()
        # A signal sums all the types; this keeps its square's coefficients near the size of the inputs.
        self.factor = EquivariantLinear(group, inputs, products, gain=(4 * group.types) ** -0.25)
        self.square = ChannelSquare(group)
        self.mix = EquivariantLinear(group, products, outputs, gain=gain)

    def forward(self, features: Tensor) -> Tensor:
        mixed: Tensor = self.mix(self.square(self.factor(features)))
        return mixed


def tensor_product(left: Tensor, right: Tensor) -> Tensor:
    """The paper's v ⊗ w for SO(2), term by term and truncated to the highest type: the factored form's reference.

    Channel `i * len(w's channels) + j` of the result pairs channel i of `left` with channel j of `right`.
    """

    def add_negative_types(features: Tensor) -> Tensor:
        coefficients = torch.complex(*features.chunk(2, dim=1))
        return torch.cat([coefficients[1:].flip(0).conj(), coefficients])

    v, w = add_negative_types(left), add_negative_types(right)
    k = torch.arange(1 - len(left), len(left))
    selection_rule = (k[:, None] + k == torch.arange(len(left))[:, None, None]).to(v)
    product = torch.einsum("tkm,kib,mjb->tijb", selection_rule, v, w).flatten(1, 2)
    return torch.cat([product.real, product.imag], dim=1)
