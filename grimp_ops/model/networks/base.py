"""The `Network` interface, its registry, and the structure that a network is built from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from threading import Lock
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from grimp_ops.errors import InputError
from grimp_ops.graph.node_ids import NodeIds
from grimp_ops.model.additive_effects import AdditiveEffects
from grimp_ops.model.base import Record
from grimp_ops.model.encoding import RESERVED_TOKEN_COUNT, ColumnEncoder, EncoderLimits
from grimp_ops.model.experts.base import StoredExpert
from grimp_ops.model.experts.group_lookup import GroupLookup
from grimp_ops.model.formula_solver import CalibratedFormula
from grimp_ops.model.networks.convolution import ValueConvolution
from grimp_ops.model.networks.features import TextEncoder, TextLookup, encode_text_cells
from grimp_ops.model.networks.fixed_messages import FixedMessages
from grimp_ops.model.networks.ridge import RidgeEnsemble
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.registry import Registry
from grimp_ops.spec import ModelSpec

# The names are the values of `model.architecture`.
NETWORK_REGISTRY: Registry[type[Network]] = Registry(
    {
        "default": "grimp_ops.model.networks.mixture:MixtureOfExpertsNetwork",
        "paper": "grimp_ops.model.networks.paper:PaperNetwork",
    }
)
ROW_BLOCK_SIZE = 8  # rows; a column predicts whole blocks of a batch, which are faster to gather than single rows
MASKED_LOGIT = -40.0  # excludes a choice from a softmax; much lower logits slow `exp` down

_seed_lock = Lock()  # torch's layers draw their initial weights from one generator, which all threads share


class ModelStructure(Record):
    """Everything that inference needs beside the network and the counts. Each list has an entry for each column."""

    settings: ModelSpec
    columns: list[ColumnProfile]
    encoders: list[ColumnEncoder]
    experts: list[list[StoredExpert]]  # group lookups first
    text_encoders: list[TextEncoder]
    ridge: RidgeEnsemble | None
    fds: list[tuple[tuple[int, ...], int]]  # one entry for each FD: the column indexes of its two sides
    fixed_messages: FixedMessages | None = None  # only in format 1, for the columns of `text_encoders`
    convolution: ValueConvolution | None = None  # fitted after the network; format 1 has none
    formulas: tuple[CalibratedFormula, ...] = ()  # format 1 has none
    additive_effects: tuple[AdditiveEffects, ...] = ()  # format 1 has none
    context_count: int = 0  # the last columns, which come from other tables and are never predicted
    # A context column and a foreign key column that selects its value. Hiding the second hides the first.
    derived_pairs: tuple[tuple[int, int], ...] = ()

    @property
    def target_count(self) -> int:
        return len(self.columns) - self.context_count

    @cached_property
    def lookups(self) -> list[list[GroupLookup]]:
        return [[expert for expert in experts if isinstance(expert, GroupLookup)] for experts in self.experts]

    @cached_property
    def is_trained(self) -> np.ndarray:
        """False for a column that had no value in training, such as the key."""
        return np.array([encoder.distinct_count > 0 for encoder in self.encoders])

    def describe_experts(self, column_index: int) -> list[str]:
        column_names = [column.name for column in self.columns]
        return [expert.describe_evidence(column_names) for expert in self.experts[column_index]]


@dataclass(frozen=True)
class NetworkInputs:
    tokens: Tensor  # rows x columns; 0 is a null cell
    numbers: Tensor  # rows x numeric columns, standardized
    value_features: Tensor  # rows x the columns of `ModelStructure.text_encoders` x features

    @classmethod
    def encode_rows(cls, structure: ModelStructure, matrix: NodeIds, original: NodeIds, get_texts: TextLookup) -> Self:
        """`original` is `matrix` before any cell was hidden or filled."""
        columns = list(zip(structure.encoders, matrix, strict=True))
        tokens = np.stack([encoder.encode_tokens(ids) for encoder, ids in columns], 1)
        z_scores = [encoder.scaler.standardize_ids(ids) for encoder, ids in columns if encoder.scaler]
        numbers = np.stack(z_scores, 1, dtype=np.float32) if z_scores else np.zeros((len(tokens), 0), np.float32)
        features = encode_text_cells(structure.text_encoders, matrix, get_texts)
        if fixed := structure.fixed_messages:
            features = np.concatenate([fixed.compute_means(matrix, original, structure.encoders), features], 2)
        return cls(torch.from_numpy(tokens), torch.from_numpy(numbers), torch.from_numpy(features))

    def __len__(self) -> int:
        return len(self.tokens)

    def select_rows(self, rows: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name).index_select(0, rows) for field in fields(self)))

    def split_rows(self, row_count: int) -> list[Self]:
        parts = (getattr(self, field.name).split(row_count) for field in fields(self))
        return [type(self)(*tensors) for tensors in zip(*parts, strict=True)]

    def to(self, device: torch.device) -> Self:
        return type(self)(*(getattr(self, field.name).to(device) for field in fields(self)))


class NetworkOutputs(NamedTuple):
    """The first axis of each tensor is the column, and the last is the cell."""

    class_probabilities: Tensor
    value_weights: Tensor  # the attention over the head and then the experts, for the choice of a value
    mean_weights: Tensor  # the same, for the mean of a number
    mean: Tensor  # standardized
    log_error: Tensor  # the logarithm of the mean's expected absolute error


class Targets(NamedTuple):
    """Each tensor is columns x cells."""

    label: Tensor
    within_class_probability: Tensor
    z_score: Tensor
    weight: Tensor  # zero for a null cell and for a holdout cell


@dataclass(frozen=True)
class TrainingSchedule:
    step_count: int
    batch_size: int
    target_fraction: float  # of a batch's rows, which each column predicts
    learning_rate: float
    weight_decay: float
    batches_per_step: int = 1  # they run in parallel
    early_stopping_rounds: int | None = None  # evaluations of the holdout loss without an improvement


class Network(nn.Module, ABC):
    """The order in which a subclass creates its parameters determines their random initial values."""

    masks_targets_jointly: ClassVar[bool]  # the trainer hides all of a batch's targets; otherwise each head does
    uses_experts: ClassVar[bool]
    encoder_limits: ClassVar[EncoderLimits]
    holdout_fraction: ClassVar[float] = 0.0  # of the cells, for early stopping
    class_log_prior: Tensor
    class_means: Tensor
    is_numeric: Tensor
    token_offsets: Tensor  # the index of each column's first token in the shared table, then that table's size

    def __init__(self, structure: ModelStructure) -> None:
        super().__init__()
        encoders = structure.encoders
        self.derived_pairs = structure.derived_pairs
        self.slot_count = max(1, *map(len, structure.experts))
        self.class_count = max(1, *(len(encoder.class_ids) for encoder in encoders))
        log_priors = [np.log(encoder.class_sizes / encoder.class_sizes.sum()) for encoder in encoders]
        class_means = [encoder.class_means for encoder in encoders]
        token_counts = [len(encoder.token_ids) + RESERVED_TOKEN_COUNT for encoder in encoders]
        self.register_constant("class_log_prior", pad_rows(log_priors, self.class_count, MASKED_LOGIT)[..., None])
        self.register_constant("class_means", pad_rows(class_means, self.class_count, 0)[..., None])
        self.register_constant("is_numeric", torch.tensor([encoder.scaler is not None for encoder in encoders]))
        self.register_constant("token_offsets", torch.from_numpy(np.cumsum([0, *token_counts])))

    def register_constant(self, name: str, tensor: Tensor) -> None:
        """Register a tensor that moves with the network, and is rebuilt instead of saved."""
        self.register_buffer(name, tensor, persistent=False)

    def get_parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        """Return the optimizer's groups. A checkpoint identifies a parameter by its index in them."""
        undecayed = set(self.list_undecayed_parameters())
        return [
            {"params": [p for p in self.parameters() if p not in undecayed], "weight_decay": weight_decay},
            {"params": [p for p in self.parameters() if p in undecayed], "weight_decay": 0.0},
        ]

    @abstractmethod
    def list_undecayed_parameters(self) -> list[nn.Parameter]: ...

    @abstractmethod
    def create_schedule(self, row_count: int, epoch_count: int | None) -> TrainingSchedule: ...

    @abstractmethod
    def compute_states(self, inputs: NetworkInputs, is_visible: Tensor) -> Tensor:
        """Return the hidden state of each row, from the cells where `is_visible` is true."""

    @abstractmethod
    def predict_blocks(self, states: Tensor, blocks: Tensor, expert_features: Tensor) -> NetworkOutputs:
        """Predict each column in its own `blocks` of rows. `expert_features` is columns x features x slots x cells."""

    @abstractmethod
    def predict_column(self, states: Tensor, column_index: int, expert_features: Tensor) -> NetworkOutputs:
        """Predict one column in all rows."""

    @abstractmethod
    def compute_loss(self, outputs: NetworkOutputs, targets: Targets, expert_features: Tensor) -> Tensor: ...

    def prepare_training(self, inputs: NetworkInputs, is_holdout: Tensor, get_texts: TextLookup) -> None:
        """Called with the training sample, before the first step."""

    def prepare_inference(self) -> None:
        """Called after the last step."""


def create_network(structure: ModelStructure) -> Network:
    """Return a network whose weights depend only on the seed. The caller's random state is preserved."""
    network_class = NETWORK_REGISTRY.load_factory(structure.settings.architecture)
    with _seed_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(structure.settings.seed)
        return network_class(structure)


def select_device(name: str) -> torch.device:
    """Return the device for the value `name` of `model.device`."""
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("model.device is 'cuda', but torch finds no CUDA device.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def pad_rows(rows: Sequence[np.ndarray], width: int, fill_value: float) -> Tensor:
    matrix = np.full((len(rows), width), fill_value, np.float32)
    for padded_row, row in zip(matrix, rows, strict=True):
        padded_row[: len(row)] = row
    return torch.from_numpy(matrix)
