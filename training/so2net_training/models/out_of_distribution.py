"""Two auxiliary outputs: an out-of-distribution score, and an embedding for similarity search."""

import torch
from scipy.cluster import hierarchy
from torch import Tensor, nn

EMBEDDING_LENGTH = 64
# Each Gaussian adds a square matrix to the graph.
MAX_GAUSSIANS = 10
# The target fraction of in-distribution images with the status `unfamiliar`.
FALSE_POSITIVE_RATE = 0.015
# With fewer training images the threshold is uncertain, so it is raised.
_SMALL_DATASET_SIZE = 400
_FOLD_COUNT = 5


class Embedding(nn.Module):
    """Projects invariants [batch, width] onto the training set's principal components, with unit length."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(width))
        self.directions = nn.Buffer(torch.eye(width)[:, :EMBEDDING_LENGTH].clone())

    def forward(self, invariants: Tensor) -> Tensor:
        vectors = torch.addmm(-self.mean @ self.directions, invariants, self.directions)
        return vectors / vectors.square().sum(dim=1, keepdim=True).sqrt()

    @torch.no_grad()
    def fit(self, invariants: Tensor) -> None:
        self.mean.copy_(invariants.mean(dim=0))
        self.directions.copy_(torch.linalg.eigh(invariants.T.cov())[1].flip(1)[:, :EMBEDDING_LENGTH])


class MahalanobisScore(nn.Module):
    """Maps invariants [batch, width] to the squared Mahalanobis distance to the nearest class, with a threshold of 1.

    Each class is a Gaussian with its own covariance. With over `MAX_GAUSSIANS` classes, the most similar share one.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        groups = min(classes, MAX_GAUSSIANS)
        self.mean = nn.Buffer(torch.zeros(width))
        self.whitening = nn.Buffer(torch.eye(width).repeat(1, groups))
        self.centres = nn.Buffer(torch.zeros(groups * width))  # The spelling is a key of stored weights.

    def forward(self, invariants: Tensor) -> Tensor:
        whitened = torch.addmm(-self.centres, invariants - self.mean, self.whitening)
        return torch.unflatten(whitened * whitened, 1, (-1, len(self.mean))).sum(dim=2).amin(dim=1)

    @torch.no_grad()
    def fit(self, training: Tensor, labels: Tensor, held_out: Tensor) -> None:
        """`training` and `held_out` are [views, images, width], and `labels` [images] are those of `training`.

        The held-out images alone are too few to set the threshold. So the training images are also scored, by five-fold
        cross-validation. The network has fitted them, so their scores are scaled to match the held-out median.
        """
        folds, distances = torch.arange(len(labels), device=labels.device) % _FOLD_COUNT, []
        for fold in folds.unique():
            self._fit_gaussians(training[:, folds != fold], labels[folds != fold])
            distances.append(self(training[:, folds == fold].flatten(0, 1)))
        self._fit_gaussians(training, labels)
        train_scores, held_out_scores = torch.cat(distances), self(held_out.flatten(0, 1))
        train_scores *= (held_out_scores.median() / (train_scores.median() + 1e-9)).clamp(min=1)
        threshold = (
            torch.cat([train_scores, held_out_scores]).quantile(1 - FALSE_POSITIVE_RATE).clamp(min=len(self.mean))
        )
        threshold *= max(_SMALL_DATASET_SIZE / len(labels), 1) ** 0.4
        self.whitening.div_(threshold.sqrt())
        self.centres.div_(threshold.sqrt())

    def _fit_gaussians(self, views: Tensor, labels: Tensor) -> None:
        self.mean.copy_(views.mean(dim=(0, 1)))
        values, width = (views - self.mean).flatten(0, 1).double(), len(self.mean)
        groups = _cluster_classes(values, labels.repeat(len(views)))
        members = [values[groups == group] for group in groups.unique()]
        scatters = [(samples - samples.mean(dim=0)).T @ (samples - samples.mean(dim=0)) for samples in members]
        pooled = torch.stack(scatters).sum(dim=0) / len(values)
        pooled += torch.diag(3e-4 * pooled.diag() + 1e-6)  # Prevents an infinite weight for a constant feature.
        whitenings, centers = [], []
        for index in range(len(self.centres) // width):
            samples, scatter = members[index % len(members)], scatters[index % len(members)]
            # Shrink toward the pooled covariance, more strongly for a class with fewer images.
            prior_count = 0.15 * len(samples) + 20
            covariance = (scatter + prior_count * pooled) / (len(samples) + prior_count)
            whitenings.append(torch.linalg.inv(torch.linalg.cholesky(covariance)).T)
            centers.append(samples.mean(dim=0) @ whitenings[-1])
        self.whitening.copy_(torch.cat(whitenings, dim=1))
        self.centres.copy_(torch.cat(centers))


def _cluster_classes(values: Tensor, labels: Tensor) -> Tensor:
    """Each value's group index, with at most `MAX_GAUSSIANS` groups. A class is never split."""
    classes, class_indices = labels.unique(return_inverse=True)
    if len(classes) <= MAX_GAUSSIANS:
        return labels
    means = torch.stack([values[labels == label].mean(dim=0) for label in classes]) / (values.std(dim=0) + 1e-3)
    groups = hierarchy.fcluster(hierarchy.ward(means.cpu().numpy()), MAX_GAUSSIANS, "maxclust")
    return torch.as_tensor(groups, device=labels.device)[class_indices]
