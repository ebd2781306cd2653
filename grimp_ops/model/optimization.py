"""The training loop. Training is self-supervised: it hides non-null cells and predicts them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from upath import UPath

from grimp_ops.model.checkpoint import Checkpoint
from grimp_ops.model.networks.base import ROW_BLOCK_SIZE, Network, NetworkInputs, Targets, TrainingSchedule
from grimp_ops.model.runtime import EagerAdamW, configure_torch_thread

type ProgressCallback = Callable[[int, int], None]  # receives the counts of completed steps and of all steps
type StateUpdate = Callable[[Tensor, Tensor], Tensor]  # from row indexes and visible cells to an addend of their states

_EVALUATION_INTERVAL_COUNT = 30  # entries of the loss history
_HOLDOUT_BATCH_COUNT = 2  # for each evaluation of the holdout loss
# Tuned on the benchmark tables.
_WARMUP_STEP_COUNT = 10
_ADAM_BETAS = (0.8, 0.95)


class TrainingDataset(NamedTuple):
    inputs: NetworkInputs
    targets: Tensor  # target columns x rows x the fields of `Targets`
    expert_features: Tensor  # columns x rows x features x slots, in half precision to save memory
    is_holdout: Tensor  # columns x rows

    def to(self, device: torch.device) -> TrainingDataset:
        return TrainingDataset(self.inputs.to(device), *(tensor.to(device) for tensor in self[1:]))

    @property
    def weights(self) -> Tensor:
        return self.targets[..., -1]

    def replace_weights(self, weights: Tensor) -> TrainingDataset:
        return self._replace(targets=torch.cat([self.targets[..., :-1], weights[..., None]], 2))


class Batch(NamedTuple):
    rows: Tensor
    blocks: Tensor  # for each column, the blocks of `rows` that it predicts


def train_network(
    network: Network,
    dataset: TrainingDataset,
    schedule: TrainingSchedule,
    seed: int,
    checkpoint_directory: UPath | None = None,
    report_progress: ProgressCallback | None = None,
    extension: nn.Module | None = None,
) -> list[float]:
    """Train `network` in place, and return the loss of each interval: the holdout loss if training stops early.

    The batches of a step run in parallel. Their gradients are summed in order, so the thread count changes no weight.
    With an `extension`, which is a `StateUpdate`, only that is trained.
    """
    step_count, stopping_rounds = schedule.step_count, schedule.early_stopping_rounds
    groups = (
        [{"params": [*extension.parameters()]}] if extension else network.get_parameter_groups(schedule.weight_decay)
    )
    optimizer = EagerAdamW(groups, schedule.learning_rate, _ADAM_BETAS)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    checkpoint = Checkpoint(checkpoint_directory, network, optimizer)
    history = checkpoint.restore_state()
    intervals = np.array_split(np.arange(step_count), min(_EVALUATION_INTERVAL_COUNT, step_count))
    first_step = sum(map(len, intervals[: len(history)]))
    batches = islice(sample_batches(dataset, schedule, seed), first_step * schedule.batches_per_step, None)

    def compute_rate_factor(steps_since_start: int) -> float:
        step = first_step + steps_since_start
        return min((step + 1) / _WARMUP_STEP_COUNT, 1) * (1 - step / step_count)

    def compute_gradients(batch: Batch) -> tuple[Tensor, ...]:
        """Return the loss, and then the gradient of each parameter."""
        loss = compute_batch_loss(network, dataset, batch, extension)
        return loss.detach(), *torch.autograd.grad(loss, parameters, materialize_grads=True)

    scheduler = LambdaLR(optimizer, compute_rate_factor)
    worker_count = min(schedule.batches_per_step, pa.cpu_count()) - 1 if dataset.targets.is_cpu else 0
    with ThreadPoolExecutor(max(worker_count, 1), initializer=configure_torch_thread) as pool:
        for steps in intervals[len(history) :]:
            if stopping_rounds and history and len(history) - np.argmin(history) > stopping_rounds:
                break
            losses = []
            for _ in steps:
                step_batches = list(islice(batches, schedule.batches_per_step))
                own_count = -(-len(step_batches) // (worker_count + 1))
                other_results = pool.map(compute_gradients, step_batches[own_count:])
                results = [*map(compute_gradients, step_batches[:own_count]), *other_results]
                loss, *gradients = (sum(others, first) for first, *others in zip(*results, strict=True))
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient.contiguous()
                optimizer.step()
                scheduler.step()
                losses.append(loss / len(results))
            if stopping_rounds:
                losses = _compute_holdout_losses(network, dataset, schedule, seed)
            history.append(float(torch.stack(losses).mean()))
            checkpoint.save_if_due(history)
            if report_progress:
                report_progress(int(steps[-1]) + 1, step_count)
    network.zero_grad()
    return history


def sample_batches(dataset: TrainingDataset, schedule: TrainingSchedule, seed: int) -> Iterator[Batch]:
    """Yield batches without end. In each round of epochs every cell is a target once, which wastes no label."""
    rng, (column_count, row_count) = np.random.default_rng(seed), dataset.is_holdout.shape
    batch_count, block_count = -(-row_count // schedule.batch_size), schedule.batch_size // ROW_BLOCK_SIZE
    target_count = round(schedule.target_fraction * block_count)
    while True:
        rows = np.resize(rng.permutation(row_count), (batch_count, schedule.batch_size))
        blocks = rng.random((batch_count, column_count, block_count)).argsort()
        for start in range(0, block_count - target_count + 1, target_count):
            for index in rng.permutation(batch_count):
                arrays = rows[index], blocks[index, :, start : start + target_count]
                yield Batch(*(torch.from_numpy(array).to(dataset.targets.device) for array in arrays))


def compute_batch_loss(
    network: Network, dataset: TrainingDataset, batch: Batch, update_states: StateUpdate | None = None
) -> Tensor:
    rows, blocks = batch
    inputs, column_count = dataset.inputs.select_rows(rows), len(blocks)
    is_visible = inputs.tokens > 0
    if network.masks_targets_jointly:
        # Real nulls are correlated, so the first row of each block also takes the null pattern of the second.
        is_visible[::ROW_BLOCK_SIZE] &= is_visible[1::ROW_BLOCK_SIZE].clone()
        is_input = is_visible.new_ones(len(rows) // ROW_BLOCK_SIZE, is_visible.shape[1]).scatter_(0, blocks.T, False)
        is_visible.view(len(is_input), ROW_BLOCK_SIZE, -1).mul_(is_input[:, None])
        for derived_index, source_index in network.derived_pairs:
            is_visible[:, derived_index] &= is_visible[:, source_index]
    target_rows = rows.view(-1, ROW_BLOCK_SIZE)[blocks].flatten(1)
    cells = (target_rows + torch.arange(column_count, device=rows.device)[:, None] * len(dataset.inputs)).flatten()

    def gather_cells(tensor: Tensor) -> Tensor:
        selected = tensor.flatten(0, 1).index_select(0, cells).float()
        return selected.unflatten(0, target_rows.shape).movedim(1, -1).contiguous()

    features = gather_cells(dataset.expert_features)
    states = network.compute_states(inputs, is_visible)
    outputs = network.predict_blocks(
        states + update_states(rows, is_visible) if update_states else states, blocks, features
    )
    return network.compute_loss(outputs, Targets(*gather_cells(dataset.targets).unbind(1)), features)


@torch.no_grad()
def _compute_holdout_losses(
    network: Network, dataset: TrainingDataset, schedule: TrainingSchedule, seed: int
) -> list[Tensor]:
    batches = islice(sample_batches(dataset, replace(schedule, target_fraction=1), seed), _HOLDOUT_BATCH_COUNT)
    holdout = dataset.replace_weights(dataset.is_holdout)
    return [compute_batch_loss(network, holdout, batch) for batch in batches]
