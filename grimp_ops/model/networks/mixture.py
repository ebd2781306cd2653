"""The default architecture: a row encoder, a head for each column, and attention over the column's experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from grimp_ops.model.encoding import DEFAULT_ENCODER_LIMITS
from grimp_ops.model.experts.base import GATE_FEATURE_COUNT, ExpertFeature
from grimp_ops.model.experts.group_lookup import GroupLookup
from grimp_ops.model.networks.base import (
    MASKED_LOGIT,
    ROW_BLOCK_SIZE,
    ModelStructure,
    Network,
    NetworkInputs,
    NetworkOutputs,
    Targets,
    TrainingSchedule,
    pad_rows,
)
from grimp_ops.model.networks.features import TEXT_FEATURE_SIZE


@dataclass(frozen=True)
class MixtureParameters:
    """All values are tuned on the benchmark tables. A saved model depends on the first group."""

    width: int = 64
    block_count: int = 2
    gate_scale: float = 5.0  # multiplies the gates' effective learning rate: they are few and well determined
    fd_logit_bias: float = 2.0
    max_input_z_score: float = 5.0
    log_error_range: tuple[float, float] = (-9, 4)
    log_factor_range: tuple[float, float] = (-6, 3)

    # Standard deviations of the initial weights, before the division by the root of the fan-in.
    embedding_std: float = 0.1
    projection_std: float = 0.5
    block_std: float = 0.6
    head_std: float = 0.005  # not divided
    # Gates x features. The gates are an expert's logit for a value, its logit for a mean, and its log error.
    initial_gates: tuple[tuple[float, ...], ...] = (
        (-0.3, 0.2, 0.5, 0.1, -0.2),
        (-0.4, 0, 0.4, 0.5, -0.2),
        (0, 0, 0, -0.5, 0),
    )

    # From each row count: the rows of a batch, and the batches of a step.
    batch_shapes: tuple[tuple[int, int, int], ...] = ((0, 256, 1), (2000, 256, 2), (55_000, 384, 2))
    step_count_factor: float = 1.6  # the step count is this times a power of the row count
    step_count_exponent: float = 0.52
    min_step_count: int = 20
    target_fraction: float = 0.25  # of a batch's rows
    learning_rate: float = 0.016
    total_weight_decay: float = 60  # over the step count, so a small table is regularized more
    max_weight_decay: float = 1.5

    huber_delta: float = 3.0  # standard deviations
    max_error_ratio: float = 30  # of an error to the expected error, in the Laplace loss
    min_squared_error: float = 0.02  # variances
    # The weights of a numeric column's losses, beside the Huber loss.
    value_loss_weight: float = 0.2
    laplace_loss_weight: float = 0.1
    class_loss_weight: float = 0.4


PARAMETERS = MixtureParameters()
_GATE_COUNT = 3
_MAX_ONE_HOT_TOKENS_PER_COLUMN = 25  # measured: up to this mean, a matrix product has the faster backward pass


class GatedResidualBlock(nn.Module):
    """A SwiGLU block. Its two halves multiply, so one cell can switch the effect of another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(width, 2 * width) * PARAMETERS.block_std / width**0.5)
        self.up_bias = nn.Parameter(torch.arange(2.0).repeat_interleave(width))
        self.down = nn.Parameter(torch.randn(width, width) * PARAMETERS.block_std / width**0.5)

    def forward(self, states: Tensor) -> Tensor:
        # RMS normalization. Its scale gets no gradient, which halves the operations of the backward pass.
        scales = states.detach().square().mean(1, keepdim=True).add_(torch.finfo(states.dtype).eps).rsqrt_()
        gate, signal = torch.addmm(self.up_bias, states * scales, self.up).chunk(2, 1)
        return torch.addmm(states, functional.silu(gate) * signal, self.down)


class MixtureOfExpertsNetwork(Network):
    masks_targets_jointly = True
    uses_experts = True
    encoder_limits = DEFAULT_ENCODER_LIMITS
    numeric_indexes: Tensor
    text_indexes: Tensor
    bin_starts: Tensor
    bin_slopes: Tensor
    bin_means: Tensor
    bin_scales: Tensor
    expert_bias: Tensor
    gate_mask: Tensor
    head_indexes: Tensor
    is_skewed: Tensor
    loss_weights: Tensor  # losses x columns x 1
    minima: Tensor

    def __init__(self, structure: ModelStructure) -> None:
        super().__init__(structure)
        encoders, width = structure.encoders, PARAMETERS.width
        column_count, class_count, slot_count = len(encoders), self.class_count, self.slot_count
        tree_count = sum(expert.kind == "boosted_trees" for experts in structure.experts for expert in experts)
        self._tree_fraction = tree_count / structure.target_count
        text_indexes = [text_encoder.column_index for text_encoder in structure.text_encoders]
        value_feature_size = TEXT_FEATURE_SIZE + (len(fixed.row_mean) if (fixed := structure.fixed_messages) else 0)
        expert_bias = torch.stack([_build_expert_bias(lookups, slot_count) for lookups in structure.lookups])
        self.register_constant("numeric_indexes", self.is_numeric.nonzero()[:, 0])
        self.register_constant("text_indexes", torch.tensor(text_indexes, dtype=torch.long))
        self.register_constant("expert_bias", expert_bias[..., None])
        self.register_constant("gate_mask", torch.eye(slot_count)[:, None] * PARAMETERS.gate_scale)
        self._register_bins([encoder.scaler.knots for encoder in encoders if encoder.scaler])
        scalers = [encoder.scaler for encoder in encoders]
        self.register_constant("is_skewed", torch.tensor([bool(s and s.is_skewed) for s in scalers])[:, None, None])
        self.register_constant("minima", pad_rows([s.knots[:1] if s else np.zeros(1) for s in scalers], 1, 0)[:, None])
        number_weights = [
            1,
            PARAMETERS.laplace_loss_weight,
            -PARAMETERS.value_loss_weight,
            -PARAMETERS.class_loss_weight,
        ]
        loss_weights = torch.tensor([number_weights if scaler else [0.0, 0, -1, -1] for scaler in scalers])
        self.register_constant("loss_weights", loss_weights.T[..., None].contiguous())
        # All heads are rows of one matrix. A column has rows for its classes, its mean and error, and its experts.
        is_used = np.zeros((column_count, class_count + 2 + slot_count), bool)
        for row, encoder, experts in zip(is_used, encoders, structure.experts, strict=True):
            row[: len(encoder.class_ids)] = row[class_count + 2 : class_count + 2 + len(experts)] = True
            row[class_count : class_count + 2] = encoder.scaler is not None
        is_used[structure.target_count :] = False
        self.register_constant("head_indexes", torch.from_numpy(is_used.cumsum().reshape(is_used.shape) * is_used))

        token_count, fan_in_root = int(self.token_offsets[-1]), column_count**0.5
        feature_count = self.bin_starts.numel() + len(self.numeric_indexes) + len(text_indexes) * value_feature_size
        self.embedding = nn.Parameter(torch.randn(token_count, width) * PARAMETERS.embedding_std / fan_in_root)
        self.projection = nn.Parameter(torch.randn(feature_count, width) * PARAMETERS.projection_std / fan_in_root)
        self.blocks = nn.ModuleList(GatedResidualBlock(width) for _ in range(PARAMETERS.block_count))
        self.head = nn.Parameter(torch.randn(int(is_used.sum()) + 1, width) * PARAMETERS.head_std)
        self.head_bias = nn.Parameter(torch.zeros(len(self.head), 1))
        self.shared_gates = nn.Parameter(torch.tensor(PARAMETERS.initial_gates)[:, None, :, None])
        self.column_gates = nn.Parameter(torch.zeros(column_count, _GATE_COUNT, slot_count, GATE_FEATURE_COUNT, 1))

    def _register_bins(self, knots: list[np.ndarray]) -> None:
        """In the piecewise-linear encoding, a feature rises from 0 to 1 across each bin. It is centered and scaled."""
        counts = [len(column) - 1 for column in knots]
        width = max(counts, default=0)
        self.register_constant("bin_starts", pad_rows([column[:-1] for column in knots], width, 0))
        self.register_constant("bin_slopes", pad_rows([1 / np.diff(column).clip(1e-6) for column in knots], width, 0))
        self.register_constant("bin_means", pad_rows([1 - (np.arange(n) + 0.5) / n for n in counts], width, 0))
        self.register_constant("bin_scales", 2 / torch.tensor(counts).clamp(1).sqrt())

    def list_undecayed_parameters(self) -> list[nn.Parameter]:
        block_biases = [block.up_bias for block in self.blocks if isinstance(block, GatedResidualBlock)]
        return [self.head_bias, self.shared_gates, self.column_gates, *block_biases]

    def create_schedule(self, row_count: int, epoch_count: int | None) -> TrainingSchedule:
        _, batch_size, batches_per_step = max(shape for shape in PARAMETERS.batch_shapes if row_count >= shape[0])
        # With trees for nearly every column, the network needs half as many steps.
        default_count = PARAMETERS.step_count_factor * row_count**PARAMETERS.step_count_exponent
        default_count *= 1 - self._tree_fraction**2 / 2
        step_count = round(epoch_count * row_count / (batch_size * batches_per_step) if epoch_count else default_count)
        step_count = max(step_count, PARAMETERS.min_step_count)
        decay = min(PARAMETERS.total_weight_decay / step_count, PARAMETERS.max_weight_decay)
        return TrainingSchedule(
            step_count, batch_size, PARAMETERS.target_fraction, PARAMETERS.learning_rate, decay, batches_per_step
        )

    def compute_states(self, inputs: NetworkInputs, is_visible: Tensor) -> Tensor:
        mask, limit = is_visible.to(self.embedding.dtype), PARAMETERS.max_input_z_score
        numbers, number_mask = inputs.numbers.to(mask.dtype), mask[:, self.numeric_indexes]
        bins = (numbers[..., None] - self.bin_starts).mul_(self.bin_slopes).clamp_(0, 1).sub_(self.bin_means)
        bins = bins.mul_((number_mask * self.bin_scales)[..., None]).flatten(1)
        value_features = (inputs.value_features * mask[:, self.text_indexes, None]).flatten(1)
        features = torch.cat([bins, numbers.clamp(-limit, limit) * number_mask, value_features], 1)
        tokens = inputs.tokens * is_visible + self.token_offsets[:-1]
        if self.training and len(self.embedding) <= _MAX_ONE_HOT_TOKENS_PER_COLUMN * tokens.shape[1]:
            states = features.new_zeros(len(tokens), len(self.embedding)).scatter_(1, tokens, 1) @ self.embedding
        else:
            states = functional.embedding_bag(tokens, self.embedding, mode="sum")
        states = torch.addmm(states, features, self.projection)
        for block in self.blocks:
            states = block(states)
        return states

    def predict_blocks(self, states: Tensor, blocks: Tensor, expert_features: Tensor) -> NetworkOutputs:
        heads = torch.addmm(self.head_bias, self.head, states.T).view(-1, ROW_BLOCK_SIZE)
        columns = slice(len(blocks))
        indexes = self.head_indexes[columns, :, None] * (len(states) // ROW_BLOCK_SIZE) + blocks[:, None]
        selected = heads.index_select(0, indexes.flatten()).view(*indexes.shape[:2], -1)
        return self._mix_experts(selected, columns, expert_features)

    def predict_column(self, states: Tensor, column_index: int, expert_features: Tensor) -> NetworkOutputs:
        indexes = self.head_indexes[column_index]
        heads = torch.addmm(self.head_bias[indexes], self.head[indexes], states.T)
        return self._mix_experts(heads[None], slice(column_index, column_index + 1), expert_features)

    def _mix_experts(self, heads: Tensor, columns: slice, features: Tensor) -> NetworkOutputs:
        class_logits, shift, log_error, expert_logits = heads.split([self.class_count, 1, 1, self.slot_count], 1)
        probabilities = (class_logits + self.class_log_prior[columns]).softmax(1)

        gates = ((self.column_gates[columns] + self.shared_gates) * self.gate_mask).flatten(3).flatten(1, 2)
        gate_outputs = torch.bmm(gates, features[:, :GATE_FEATURE_COUNT].flatten(1, 2))
        logits, log_errors = gate_outputs.unflatten(1, (_GATE_COUNT, self.slot_count)).split([2, 1], 1)
        availability_mask = (1 - features[:, ExpertFeature.IS_AVAILABLE]) * MASKED_LOGIT
        logits = logits + expert_logits.unsqueeze(1) + (availability_mask.unsqueeze(1) + self.expert_bias[columns])
        value_weights, mean_weights = functional.pad(logits, (0, 0, 1, 0)).softmax(2).unbind(1)

        head_mean = (probabilities * self.class_means[columns]).sum(1, keepdim=True)
        # A skewed column has a log link: an additive shift would dominate its typical values, and cross its minimum.
        factor = shift.clamp(*PARAMETERS.log_factor_range).expm1()
        head_mean = head_mean + torch.where(self.is_skewed[columns], (head_mean - self.minima[columns]) * factor, shift)
        mean = (mean_weights * torch.cat([head_mean, features[:, ExpertFeature.MEAN]], 1)).sum(1)
        log_error = log_error.squeeze(1) + (mean_weights.detach()[:, 1:] * log_errors.squeeze(1)).sum(1)
        log_error = log_error.clamp(*PARAMETERS.log_error_range)
        return NetworkOutputs(probabilities, value_weights, mean_weights, mean, log_error)

    def compute_loss(self, outputs: NetworkOutputs, targets: Targets, expert_features: Tensor) -> Tensor:
        class_probability = outputs.class_probabilities.gather(1, targets.label.long()[:, None])
        head_probability = class_probability * targets.within_class_probability[:, None]
        probabilities = torch.cat([head_probability, expert_features[:, ExpertFeature.TRUE_VALUE_PROBABILITY]], 1)
        value_log_likelihood = ((outputs.value_weights * probabilities).sum(1) + 1e-6).log()
        class_log_likelihood = (class_probability.squeeze(1) + 1e-9).log()
        huber = functional.huber_loss(outputs.mean, targets.z_score, reduction="none", delta=PARAMETERS.huber_delta)
        error = (outputs.mean - targets.z_score).detach().abs()
        laplace = outputs.log_error + (error * (-outputs.log_error).exp()).clamp(max=PARAMETERS.max_error_ratio)
        # Dividing by a column's RMSE gives the gradient of the RMSE, and not that of the MSE.
        cell_counts = targets.weight.sum(1, keepdim=True)
        squared_error = (huber.detach() * targets.weight).sum(1, keepdim=True) * 2 / cell_counts.clamp(1)
        weights = self.loss_weights[:, : len(huber)] * (targets.weight / cell_counts.sum().clamp(1))
        weights[0] *= (squared_error + PARAMETERS.min_squared_error).rsqrt()
        losses = torch.stack([huber, laplace, value_log_likelihood, class_log_likelihood])
        return torch.dot(losses.flatten(), weights.flatten())


def _build_expert_bias(lookups: Sequence[GroupLookup], slot_count: int) -> Tensor:
    """Return 2 x `slot_count` logits, for a value and for a mean. Only a lookup can predict a value."""
    bias = torch.zeros(2, slot_count)
    bias[0] = MASKED_LOGIT
    for index, lookup in enumerate(lookups):
        bias[0, index] = PARAMETERS.fd_logit_bias * lookup.is_fd if lookup.predicts_values else MASKED_LOGIT
        bias[1, index] = PARAMETERS.fd_logit_bias * (lookup.is_fd or lookup.is_homogeneous)
    return bias
