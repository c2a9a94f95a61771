"""The residual block of deep networks on typed features."""

from torch import Tensor, nn

from so2net_training.layers.group import Group
from so2net_training.layers.normalization import mean_square
from so2net_training.layers.product import TensorNonlinearity


class TensorBlock(nn.Module):
    """The paper's v ⊕ (v ⊗ v) and the following linear map, as a residual block on [types, 2 * channels, batch].

    The product's input is divided by its root mean square, as a deep polynomial would otherwise diverge. The product is
    quadratic, so dividing its output by the mean square is equivalent and needs no square root.
    """

    def __init__(self, group: Group, channels: int, products: int) -> None:
        super().__init__()
        self.quadratic = TensorNonlinearity(group, channels, products, channels, gain=0.5)

    def forward(self, features: Tensor) -> Tensor:
        update: Tensor = self.quadratic(features) / mean_square(features)
        return features + update
