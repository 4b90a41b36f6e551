"""Cross-fitted regression, and sampling from its held-out residuals.

The rows are split into `FOLD_COUNT` folds, and ensemble member k never trains on fold k. Every row therefore
has a held-out residual, and the spread of the members measures the uncertainty of the fit.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from antiexplore.nets import Runs, mlp, uniform_init

FOLD_COUNT = 5
DEPTH, BATCH_SIZE, LEARNING_RATE = 3, 256, 6e-3
MAX_STATISTICS_ROWS = 50_000  # for least squares and for the held-out loss
KMEANS_ROWS, KMEANS_ITERATIONS = 25_000, 8
FLAG_WEIGHT = 3.0  # of a column with the values 0 and 1, in the distance between inputs
CHUNK_ROWS = 8_192

Loss = Callable[[Tensor, Tensor], Tensor]  # elementwise, of a prediction and a target


def compute_huber_loss(prediction: Tensor, target: Tensor) -> Tensor:
    return F.smooth_l1_loss(prediction, target, reduction="none", beta=0.1)


def compute_squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).square()


def compute_cross_entropy(logit: Tensor, target: Tensor) -> Tensor:
    return F.softplus(logit) - target * logit


class Head(NamedTuple):
    """A group of outputs with one loss."""

    targets: Tensor  # [rows, outputs]
    is_valid: Tensor  # [rows] bool, the rows to train on
    loss: Loss
    weight: float = 1.0


def minimize_loss(module: nn.Module, compute_loss: Callable[[], Tensor], update_count: int) -> None:
    """Train `module` with Adam and a cosine learning rate schedule, and then freeze it."""
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, update_count)
    for _ in range(update_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        schedule.step()
    module.requires_grad_(False)


def select_evenly(rows: Tensor, max_count: int = MAX_STATISTICS_ROWS) -> Tensor:
    """Return at most `max_count` of `rows`, spread over all of them without a fixed period."""
    return rows if len(rows) <= max_count else rows[torch.arange(max_count) * len(rows) // max_count]


def find_nearest(points: Tensor, centers: Tensor) -> Tensor:
    """Return the index of the nearest of `centers` [count, dim] for each of `points` [..., dim]."""
    distances = F.linear(points, -2 * centers, centers.square().sum(1))  # up to a constant for each point
    return torch.from_numpy(distances.numpy().argmin(-1))  # several times faster than torch's argmin


class RegressionEnsemble(nn.Module):
    """One regressor per fold: least squares, plus an MLP that is fitted to the least-squares residual.

    The linear term extrapolates well on near-linear plants, and reproduces lagged columns. Each output's MLP
    term is multiplied by the factor in [0, 1] that minimizes the held-out loss, which removes an MLP that has
    only fitted noise.
    """

    def __init__(self, input_dim: int, hidden_dim: int, output_dim: int) -> None:
        super().__init__()
        runs, sizes = Runs(range(FOLD_COUNT)), (input_dim, hidden_dim, output_dim)
        self.net = mlp(runs, *sizes, DEPTH, activation=F.silu, output_init=uniform_init(1e-3))
        self.weight = nn.Buffer(torch.zeros(FOLD_COUNT, input_dim, output_dim))
        self.bias = nn.Buffer(torch.zeros(FOLD_COUNT, 1, output_dim))
        self.net_scale = nn.Buffer(torch.ones(output_dim))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [members, batch, input_dim] to [members, batch, output_dim]."""
        return torch.baddbmm(self.bias, inputs, self.weight) + self.net_scale * self.net(inputs)

    def predict_held_out(self, inputs: Tensor, folds: Tensor) -> Tensor:
        """Predict each of `inputs` [rows, input_dim] with the member that did not train on its fold."""
        rows_by_fold = [(folds == fold).nonzero()[:, 0] for fold in range(FOLD_COUNT)]
        padded_rows = nn.utils.rnn.pad_sequence(rows_by_fold, batch_first=True)  # [members, batch]
        outputs = torch.cat([self(inputs[rows]) for rows in padded_rows.split(CHUNK_ROWS, 1)], 1)
        predictions = inputs.new_empty(len(inputs), outputs.shape[-1])
        for rows, member_outputs in zip(rows_by_fold, outputs, strict=True):
            predictions[rows] = member_outputs[: len(rows)]
        return predictions

    def fit(
        self, inputs: Tensor, heads: Sequence[Head], folds: Tensor, update_count: int, device: torch.device
    ) -> None:
        """Train on `inputs` [rows, input_dim]. Only the MLP's updates run on `device`."""
        sizes = [head.targets.shape[1] for head in heads]
        for head, columns in zip(heads, torch.arange(sum(sizes)).split(sizes), strict=True):
            self._fit_linear_term(inputs, head, folds, columns)
        # Each member samples from its training rows, which are contiguous in this cyclic order.
        order, fold_sizes = folds.argsort(stable=True), folds.bincount(minlength=FOLD_COUNT)
        first_indices = fold_sizes.cumsum(0)[:, None]
        training_sizes = (len(folds) - fold_sizes).clamp(min=1)[:, None]
        generator = torch.Generator().manual_seed(0)

        self.to(device)
        inputs, residual_scale = inputs.to(device), self.net_scale.clone()
        targets = torch.cat([head.targets for head in heads], 1).to(device) / residual_scale
        weights = torch.stack([head.weight * head.is_valid for head in heads], 1).to(device)

        def compute_losses(predictions: Tensor, rows: Tensor) -> Tensor:  # [..., output_dim]
            parts = zip(
                heads,
                (predictions / residual_scale).split(sizes, -1),
                F.embedding(rows, targets).split(sizes, -1),
                F.embedding(rows, weights).split(1, -1),
                strict=True,
            )
            return torch.cat(
                [head.loss(output, target) * weight for head, output, target, weight in parts], -1
            )

        def compute_batch_loss() -> Tensor:
            offsets = torch.randint(2**62, (FOLD_COUNT, BATCH_SIZE), generator=generator) % training_sizes
            rows = order[(first_indices + offsets) % len(folds)].to(device)
            return compute_losses(self(F.embedding(rows, inputs)), rows).mean(1).sum()

        minimize_loss(self, compute_batch_loss, update_count)

        rows = select_evenly(torch.arange(len(folds)))
        rows, row_folds = rows.to(device), folds[rows].to(device)
        full = self.predict_held_out(inputs[rows], row_folds)
        self.net_scale.zero_()
        linear = self.predict_held_out(inputs[rows], row_folds)
        factors = torch.linspace(0, 1, 5, device=device)
        losses = torch.stack([compute_losses(linear.lerp(full, factor), rows).sum(0) for factor in factors])
        self.net_scale.copy_(residual_scale * factors[losses.argmin(0)])
        self.cpu()

    def _fit_linear_term(self, inputs: Tensor, head: Head, folds: Tensor, columns: Tensor) -> None:
        """Set the weights of the outputs `columns`, and scale their MLP term to the remaining residual."""
        if head.loss is compute_cross_entropy:
            self.bias[..., columns] = head.targets.mean(0).logit(1e-6)
            return
        if not len(rows := select_evenly(head.is_valid.nonzero()[:, 0])):
            return
        features, targets = F.pad(inputs[rows], (0, 1), value=1).double(), head.targets[rows].double()
        # The ridge penalty matters only if the rows are collinear, or few, as terminal rows may be.
        penalty = torch.eye(features.shape[1]) * min(1, 10 / len(rows))
        penalty[-1, -1] = 1e-9
        for fold in range(FOLD_COUNT):
            is_training = folds[rows] != fold
            is_training |= ~is_training.any()
            training_features = features[is_training]
            gram = training_features.T @ training_features + penalty
            solution = torch.linalg.solve(gram, training_features.T @ targets[is_training])
            self.weight[fold, :, columns] = solution[:-1].float()
            self.bias[fold, 0, columns] = solution[-1].float()
        residuals = features @ solution - targets
        self.net_scale[columns] = residuals.square().mean(0).sqrt().float().clamp(min=1e-4)


class ResidualSampler:
    """Draws the held-out residual of a row whose input is in the same k-means cluster as the query.

    This reproduces noise that is correlated, input-dependent or non-Gaussian, such as rare jumps of a set
    point. Member k draws only from rows outside fold k.

    Args:
        inputs: [rows, input_dim].
        residuals: [rows, output_dim].
        folds: [rows], the fold of each row.
    """

    def __init__(self, inputs: Tensor, residuals: Tensor, folds: Tensor) -> None:
        # A residual that switches a flag is valid only for inputs with the same flags.
        is_flag = ((inputs == 0) | (inputs == 1)).all(0)
        self._input_weights = torch.where(is_flag, FLAG_WEIGHT, 1.0)
        inputs = inputs * self._input_weights
        centers = _find_kmeans_centers(inputs)
        clusters = torch.cat([find_nearest(chunk, centers) for chunk in inputs.split(CHUNK_ROWS)])
        nonempty, clusters, sizes = clusters.unique(return_inverse=True, return_counts=True)
        self._centers, self._cluster_starts = centers[nonempty], sizes.cumsum(0) - sizes

        # Sorting by the first principal component makes one random number select similar residuals in all
        # clusters, which reduces the variance of a comparison with common random numbers.
        component = torch.linalg.eigh(residuals.T @ residuals).eigenvectors[:, -1]
        order = (residuals @ component).argsort(stable=True)
        self._residuals, clusters = residuals[order], clusters[order]
        is_held_out = folds[order] == torch.arange(FOLD_COUNT)[:, None]  # [members, rows]
        self._rows = (2 * clusters + is_held_out).argsort(stable=True)  # each cluster's training rows first
        self._training_sizes = torch.stack(
            [clusters[~mask].bincount(minlength=len(sizes)) for mask in is_held_out]
        )

    def sample(self, inputs: Tensor, uniform: Tensor) -> Tensor:
        """Return residuals for `inputs` [members, batch, dim], chosen by `uniform` [members, batch]."""
        clusters = find_nearest(inputs * self._input_weights, self._centers)
        offsets = (uniform * self._training_sizes.gather(1, clusters)).long()
        return self._residuals[self._rows.gather(1, self._cluster_starts[clusters] + offsets)]


def _find_kmeans_centers(inputs: Tensor) -> Tensor:
    """Return about sqrt(rows) / 2 centers. Smaller clusters would misestimate the rate of rare jumps."""
    points = inputs[torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:KMEANS_ROWS]]
    centers = points[: math.ceil(len(inputs) ** 0.5 / 2)]
    for _ in range(KMEANS_ITERATIONS):
        _, clusters, sizes = find_nearest(points, centers).unique(return_inverse=True, return_counts=True)
        centers = (
            points.new_zeros(len(sizes), points.shape[1]).index_add(0, clusters, points) / sizes[:, None]
        )
    return centers
