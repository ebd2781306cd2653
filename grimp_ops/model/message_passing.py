"""Learns message passing between rows and values on top of a trained network, and keeps it where it gains.

A row's message is a learned function of its state. A row receives the mean message of the *other* rows of each of its
values, so a hidden cell cannot return to its own row. That pools weak evidence from all columns of an entity's rows.
"""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from grimp_ops.data.arrays import IntArray
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, combine_hashes
from grimp_ops.model.encoding import RARE_VALUE_TOKEN
from grimp_ops.model.networks.base import ModelStructure, Network, TrainingSchedule
from grimp_ops.model.networks.convolution import ValueConvolution
from grimp_ops.model.networks.value_sums import ValueSums
from grimp_ops.model.optimization import TrainingDataset, compute_batch_loss, sample_batches, train_network
from grimp_ops.model.runtime import guard_torch_geometric_import

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MessagePassingParameters:
    """Heuristics. Limits on counts bound the run time, and a gain is in nats for each cell."""

    min_row_count: int = 1000
    min_rare_fraction: float = 0.25  # of a key column's non-null cells have no embedding, and share their value
    max_key_count: int = 4
    neighbor_count: int = 8  # sampled rows, for each row and key column
    screening_batch_count: int = 6
    screening_size: int = 12  # principal components of the messages and of the gradients
    min_screening_gain: float = 0.01
    step_count: int = 60
    learning_rate: float = 0.004
    holdout_interval: int = 4  # one row in this many tests the gain
    holdout_batch_count: int = 16
    min_gain: float = 0.003  # after the subtraction of two standard errors


PARAMETERS = MessagePassingParameters()
_STATE_BATCH_SIZE = 2048  # rows


class SageLayers(nn.Module):
    """A GraphSAGE layer for each key column. They share the function from a row's state to its message."""

    def __init__(self, states: Tensor, neighbors: dict[int, Tensor]) -> None:
        super().__init__()
        with guard_torch_geometric_import():
            from torch_geometric.nn import SAGEConv

        self._states, self._neighbors, width = states, neighbors, states.shape[1]
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch_geometric")
            self.layers = nn.ModuleList(
                SAGEConv(width, width, root_weight=False, bias=False, project=True) for _ in neighbors
            )
        self.message = nn.Linear(width, width, device="meta")
        self.message.weight = nn.Parameter(torch.eye(width) / float(states.std()))
        self.message.bias = nn.Parameter(torch.zeros(width))
        for layer in self.layers:
            layer.lin = self.message
            nn.init.zeros_(layer.get_parameter("lin_l.weight"))

    def forward(self, rows: Tensor, is_visible: Tensor) -> Tensor:
        updates = []
        for layer, (column_index, neighbors) in zip(self.layers, self._neighbors.items(), strict=True):
            selected = neighbors[rows]
            targets, slots = ((selected >= 0) & is_visible[:, column_index, None]).nonzero().T
            edges = torch.stack([torch.arange(len(targets), device=rows.device), targets])
            counts = (selected >= 0).sum(1, keepdim=True)
            means = layer((self._states[selected[targets, slots]], None), edges, (len(targets), len(rows)))
            updates.append(means * counts / (counts + 1))
        return torch.stack(updates).sum(0)


def fit_convolution(
    structure: ModelStructure, network: Network, dataset: TrainingDataset, schedule: TrainingSchedule, matrix: NodeIds
) -> ValueConvolution | None:
    """Return None unless message passing lowers the loss of rows that it was not trained on."""
    seed, device = structure.settings.seed, dataset.targets.device
    neighbors = {index: torch.from_numpy(rows).to(device) for index, rows in _select_key_columns(structure, matrix)}
    if not neighbors:
        return None
    with torch.no_grad():
        batches = dataset.inputs.split_rows(_STATE_BATCH_SIZE)
        states = torch.cat([network.compute_states(batch, batch.tokens > 0) for batch in batches])
    neighbors = _screen_key_columns(network, dataset, schedule, states, neighbors, seed)
    if not neighbors:
        return None
    layers = SageLayers(states, neighbors).to(device)
    is_holdout = torch.from_numpy(
        np.random.default_rng(seed).permutation(len(states)) % PARAMETERS.holdout_interval == 0
    )
    training, holdout = (
        dataset.replace_weights(dataset.weights * mask.to(device)) for mask in (~is_holdout, is_holdout)
    )
    schedule = replace(schedule, step_count=PARAMETERS.step_count, learning_rate=PARAMETERS.learning_rate)
    train_network(network, training, schedule, seed, extension=layers)
    with torch.no_grad():
        gains = np.array(
            [
                float(compute_batch_loss(network, holdout, batch) - compute_batch_loss(network, holdout, batch, layers))
                for batch in islice(sample_batches(holdout, schedule, seed), PARAMETERS.holdout_batch_count)
            ]
        )
    logger.info("Message passing over %d columns lowers the holdout loss by %.4f", len(neighbors), gains.mean())
    if gains.mean() - 2 * gains.std() / len(gains) ** 0.5 < PARAMETERS.min_gain:
        return None
    return _export_layers(layers.cpu(), states.cpu(), matrix, list(neighbors))


def _select_key_columns(structure: ModelStructure, matrix: NodeIds) -> list[tuple[int, IntArray]]:
    """Return the columns whose values recur but have no embedding, each with the neighbors of every row."""
    row_counts = {}
    for index, (ids, encoder) in enumerate(zip(matrix, structure.encoders, strict=True)):
        if (
            len(ids) >= PARAMETERS.min_row_count
            and not encoder.scaler
            and len(encoder.token_ids) < encoder.distinct_count
        ):
            is_rare = encoder.encode_tokens(ids) == RARE_VALUE_TOKEN
            row_count = pd.Index(ids[is_rare]).duplicated(keep=False).sum()
            if row_count >= PARAMETERS.min_rare_fraction * encoder.observed_count:
                row_counts[index] = row_count
    indexes = sorted(row_counts, key=lambda index: -row_counts[index])[: PARAMETERS.max_key_count]
    return [(index, sample_neighbors(matrix[index], structure.settings.seed)) for index in indexes]


def sample_neighbors(ids: NodeIds, seed: int) -> IntArray:
    """Return rows x `neighbor_count`: other rows with the same id, padded with -1."""
    groups = pd.factorize(ids)[0]
    order = np.lexsort((np.random.default_rng(seed).random(len(ids)), groups))
    sizes, starts = np.bincount(groups)[groups[order], None], np.searchsorted(groups[order], groups[order])[:, None]
    offsets = np.arange(1, PARAMETERS.neighbor_count + 1)
    others = order[starts + (np.arange(len(ids))[:, None] - starts + offsets) % sizes]
    return np.where((offsets < sizes) & (ids[order, None] != NO_NODE), others, -1)[np.argsort(order)]


def _screen_key_columns(
    network: Network,
    dataset: TrainingDataset,
    schedule: TrainingSchedule,
    states: Tensor,
    neighbors: dict[int, Tensor],
    seed: int,
) -> dict[int, Tensor]:
    """Keep the columns that pass a score test: their neighbors' mean state predicts the gradient of a row's state.

    It costs a few steps, and saves most tables the training and the import of torch-geometric.
    """
    gradients: list[Tensor] = []
    means = []
    for batch in islice(sample_batches(dataset, schedule, seed), PARAMETERS.screening_batch_count):
        probe = states.new_zeros(len(batch.rows), states.shape[1], requires_grad=True)

        def record_means(rows: Tensor, is_visible: Tensor, probe: Tensor = probe) -> Tensor:
            selected = torch.stack([other_rows[rows] for other_rows in neighbors.values()])
            has_edge = ((selected >= 0) & is_visible.T[list(neighbors), :, None])[..., None]
            means.append(((states[selected] - states.mean(0)) * has_edge).sum(2) / (has_edge.sum(2) + 1))
            return probe

        gradients += torch.autograd.grad(compute_batch_loss(network, dataset, batch, record_means), probe)
    gradient = _whiten_columns(torch.cat(gradients))
    cells_per_row = schedule.target_fraction * float(dataset.weights.sum()) / len(states)
    kept = {}
    for (index, rows), mean in zip(neighbors.items(), map(_whiten_columns, torch.cat(means, 1)), strict=True):
        chance = (mean.square().sum(1) * gradient.square().sum(1)).sum()  # each row's product with itself
        gain = float((mean.T @ gradient).square().sum() - chance) / 2 / cells_per_row
        logger.debug("The estimated gain of message passing over column %d is %.4f", index, gain)
        if gain >= PARAMETERS.min_screening_gain:
            kept[index] = rows
    return kept


def _whiten_columns(matrix: Tensor) -> Tensor:
    """Return the leading principal components of the rows of `matrix`, each with unit norm."""
    matrix = (matrix - matrix.mean(0)).double()
    components = matrix @ torch.linalg.eigh(matrix.T @ matrix)[1][:, -PARAMETERS.screening_size :]
    return nn.functional.normalize(components, dim=0)


@torch.no_grad()
def _export_layers(layers: SageLayers, states: Tensor, matrix: NodeIds, indexes: Sequence[int]) -> ValueConvolution:
    messages, node_ids, sums = nn.functional.pad(layers.message(states).relu(), (0, 1), value=1), [], []
    for ids in matrix[indexes]:
        targets, distinct_ids = pd.factorize(ids[ids != NO_NODE])
        node_sums = messages.new_zeros(len(distinct_ids) + 1, messages.shape[1])
        sums.append(node_sums.index_add_(0, torch.from_numpy(targets), messages[ids != NO_NODE]).numpy())
        node_ids.append(distinct_ids)
    row_hashes = np.unique(combine_hashes(matrix))
    return ValueConvolution(
        value_sums=ValueSums(column_indexes=list(indexes), node_ids=node_ids, sums=sums, row_hashes=row_hashes),
        message_weights=layers.message.weight.detach().numpy().T,
        message_bias=layers.message.bias.detach().numpy(),
        output_weights=np.stack([layer.get_parameter("lin_l.weight").detach().numpy().T for layer in layers.layers]),
    )
