"""Ranks training labels by how likely they are to be wrong.

A network fits typical images early and memorizes mislabeled ones late, so its confidence in each label is averaged
over the whole run.
"""

import torch
from torch import Tensor, nn


def compute_label_confidence(logits: Tensor, labels: Tensor) -> Tensor:
    """[batch]: the probability of each label, from logits [batch, outputs, angles]."""
    return logits.logsumexp(dim=2).softmax(dim=1).gather(1, labels.clamp(min=0)[:, None])[:, 0]


class LabelConfidence(nn.Module):
    """The running mean of the confidence in each label. It is a module so that checkpoints include it."""

    def __init__(self, sample_count: int) -> None:
        super().__init__()
        self.totals, self.times_seen = nn.Buffer(torch.zeros(sample_count)), nn.Buffer(torch.zeros(sample_count))

    @torch.no_grad()
    def record_batch(self, indices: Tensor, logits: Tensor, labels: Tensor) -> None:
        self.totals.index_add_(0, indices, compute_label_confidence(logits, labels).to(self.totals))
        self.times_seen.index_add_(0, indices, torch.ones_like(indices).to(self.totals))

    def compute_means(self) -> Tensor:
        """1 for an image that was never sampled."""
        return (self.totals / self.times_seen).nan_to_num(1)
