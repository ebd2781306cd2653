"""The architecture of the GRIMP paper (Cappuzzo, Thirumuruganathan and Papotti, EDBT 2024).

Two heterogeneous graph layers and two shared linear layers give each value node a vector, and a head for each column
reads the vectors of a row. Value nodes are numbered by token, and the row nodes follow them.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional
from upath import UPath

from grimp_ops.data.arrays import FloatArray, IntArray
from grimp_ops.errors import InputError
from grimp_ops.model.encoding import RARE_VALUE_TOKEN, RESERVED_TOKEN_COUNT, EncoderLimits
from grimp_ops.model.networks.base import (
    MASKED_LOGIT,
    ROW_BLOCK_SIZE,
    ModelStructure,
    Network,
    NetworkInputs,
    NetworkOutputs,
    Targets,
    TrainingSchedule,
)
from grimp_ops.model.networks.features import TRIGRAM_BUCKET_COUNT, TextLookup, hash_trigrams
from grimp_ops.model.runtime import EagerAdamW, guard_torch_geometric_import

with guard_torch_geometric_import():
    from torch_geometric.nn import GCNConv, HeteroConv, SAGEConv


@dataclass(frozen=True)
class PaperParameters:
    """The layer and epoch counts follow the paper, and the other values are heuristics."""

    layer_count: int = 2
    max_epoch_count: int = 300
    node_size: int = 64
    shared_width: int = 128
    head_width: int = 64
    # The diagonal of the attention's matrix K.
    target_weight: float = 1.0
    fd_weight: float = 0.5
    other_weight: float = 0.1

    focal_exponent: int = 2
    batch_size_range: tuple[int, int] = (4 * ROW_BLOCK_SIZE, 1024)
    target_fraction: float = 0.5  # of a batch's rows
    learning_rate: float = 0.005
    weight_decay: float = 0.1
    early_stopping_rounds: int = 4

    # Skip-gram, for `features: embdi`.
    walk_length: int = 10  # nodes
    window_size: int = 3  # nodes on each side
    walks_per_step: int = 256
    negative_count: int = 64  # nodes for each step
    negative_weight: int = 5
    skip_gram_step_count: int = 150
    skip_gram_learning_rate: float = 0.03


PARAMETERS = PaperParameters()


class PaperNetwork(Network):
    masks_targets_jointly = False
    uses_experts = False
    encoder_limits = EncoderLimits(
        max_token_count=20_000, min_token_frequency=1, max_class_count=1000, min_class_frequency=1, max_bin_count=1
    )
    holdout_fraction = 0.2
    node_features: Tensor
    edges: Tensor
    vectors: Tensor

    def __init__(self, structure: ModelStructure) -> None:
        super().__init__(structure)
        self._structure, self._settings = structure, structure.settings
        size, width = PARAMETERS.node_size, PARAMETERS.shared_width
        self.register_buffer("vectors", torch.zeros(int(self.token_offsets[-1]), width))
        self._edge_types = [("node", f"column{index}", "node") for index in range(len(structure.encoders))]
        self._edge_counts: list[int] = []
        # Both convolutions include a self-loop.
        convolution = {"sage": SAGEConv, "gcn": GCNConv}.get(self._settings.convolution)
        with warnings.catch_warnings():  # torch-geometric inspects each layer with a deprecated function of `typing`
            warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch_geometric")
            self.layers = nn.ModuleList(
                HeteroConv({edge_type: convolution(size, size) for edge_type in self._edge_types}, aggr="mean")
                for _ in range(PARAMETERS.layer_count)
                if convolution
            )
        self.shared = nn.Sequential(nn.Linear(size, width), nn.ReLU(), nn.Linear(width, width))
        head_class = {"attention": AttentionHeads, "linear": LinearHeads, "single": SingleHead}[self._settings.head]
        self.heads = head_class(structure, self.class_count + 1)

    def list_undecayed_parameters(self) -> list[nn.Parameter]:
        """Return the biases. Those of torch's and torch-geometric's layers are the only vectors."""
        layers = [module for module in self.modules() if isinstance(module, TaskLayers)]
        task_biases = [bias for module in layers for bias in (module.first_bias, module.second_bias)]
        return task_biases + [parameter for parameter in self.parameters() if parameter.ndim == 1]

    def prepare_training(self, inputs: NetworkInputs, is_holdout: Tensor, get_texts: TextLookup) -> None:
        """Build the graph, without the edges of holdout cells."""
        value_count, has_edge = len(self.vectors), (inputs.tokens > RARE_VALUE_TOKEN) & ~is_holdout.T
        cells = torch.where(has_edge, inputs.tokens + self.token_offsets[:-1], -1)
        features = _build_node_features(self._structure, cells.numpy(), value_count, get_texts)
        self.register_constant("node_features", features)
        edges = []
        for column in cells.T:
            rows = (column >= 0).nonzero()[:, 0]
            row_to_value = torch.stack([rows + value_count, column[rows]])
            edges.append(torch.cat([row_to_value, row_to_value.flip(0)], 1))
        self._edge_counts = [edge_index.shape[1] for edge_index in edges]
        self.register_constant("edges", torch.cat(edges, 1))
        if isinstance(self.heads, AttentionHeads):
            features_by_column = features[:value_count].split(self.token_offsets.diff().tolist())
            self.heads.initialize_queries(torch.stack([vectors.mean(0) for vectors in features_by_column]))

    def prepare_inference(self) -> None:
        """Store the value vectors, so that new rows need no graph."""
        if self._edge_counts:
            with torch.no_grad():
                self.vectors.copy_(self._compute_value_vectors())
            self._edge_counts = []
            del self.node_features, self.edges

    def create_schedule(self, row_count: int, epoch_count: int | None) -> TrainingSchedule:
        return TrainingSchedule(
            step_count=epoch_count or PARAMETERS.max_epoch_count,
            batch_size=int(np.clip(row_count // ROW_BLOCK_SIZE * ROW_BLOCK_SIZE, *PARAMETERS.batch_size_range)),
            target_fraction=PARAMETERS.target_fraction,
            learning_rate=PARAMETERS.learning_rate,
            weight_decay=PARAMETERS.weight_decay,
            early_stopping_rounds=PARAMETERS.early_stopping_rounds,
        )

    def compute_states(self, inputs: NetworkInputs, is_visible: Tensor) -> Tensor:
        vectors = self._compute_value_vectors() if self._edge_counts else self.vectors
        is_known = is_visible & (inputs.tokens > RARE_VALUE_TOKEN)
        return functional.embedding(inputs.tokens + self.token_offsets[:-1], vectors) * is_known[..., None]

    def predict_blocks(self, states: Tensor, blocks: Tensor, expert_features: Tensor) -> NetworkOutputs:
        rows = (blocks[..., None] * ROW_BLOCK_SIZE + torch.arange(ROW_BLOCK_SIZE, device=blocks.device)).flatten(1)
        return self._build_outputs(self.heads(states, rows, slice(None)), slice(None), is_training=True)

    def predict_column(self, states: Tensor, column_index: int, expert_features: Tensor) -> NetworkOutputs:
        rows, tasks = torch.arange(len(states), device=states.device)[None], slice(column_index, column_index + 1)
        return self._build_outputs(self.heads(states, rows, tasks), tasks, is_training=False)

    def compute_loss(self, outputs: NetworkOutputs, targets: Targets, expert_features: Tensor) -> Tensor:
        probability = outputs.class_probabilities.gather(1, targets.label.long()[:, None])[:, 0]
        losses = -(probability + 1e-9).log()
        if self._settings.loss == "focal":
            losses = losses * (1 - probability) ** PARAMETERS.focal_exponent
        if self._settings.head != "single":
            losses = torch.where(self.is_numeric[:, None], (outputs.mean - targets.z_score) ** 2, losses)
        return ((losses * targets.weight).sum(1) / targets.weight.sum(1).clamp(1)).sum()

    def _compute_value_vectors(self) -> Tensor:
        nodes = self.node_features
        edges = dict(zip(self._edge_types, self.edges.split(self._edge_counts, 1), strict=True))
        for layer in self.layers:
            nodes = functional.rms_norm(layer({"node": nodes}, edges)["node"].relu(), [PARAMETERS.node_size])
        return self.shared(nodes[: len(self.vectors)])

    def _build_outputs(self, head_outputs: Tensor, tasks: slice, is_training: bool) -> NetworkOutputs:
        """In training, the softmax of a single head covers the classes of all columns."""
        if self._settings.head == "single":
            logits = head_outputs.unflatten(2, (-1, self.class_count + 1))[..., :-1] + self.class_log_prior[..., 0]
            task_logits = logits[:, :, tasks].diagonal(dim1=0, dim2=2).permute(2, 1, 0)
            total = logits.flatten(2).logsumexp(2)[:, None] if is_training else task_logits.logsumexp(1, keepdim=True)
            probabilities = (task_logits - total).exp()
            mean = (probabilities * self.class_means[tasks]).sum(1)
        else:
            probabilities = (head_outputs.mT[:, :-1] + self.class_log_prior[tasks]).softmax(1)
            mean = head_outputs[..., -1]
        weights = functional.pad(torch.ones_like(mean)[:, None], (0, 0, 0, self.slot_count))
        return NetworkOutputs(probabilities, weights, weights, mean, torch.zeros_like(mean))


class TaskLayers(nn.Module):
    """Two linear layers for each task. A task is the prediction of one column."""

    def __init__(self, task_count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(task_count, input_size, PARAMETERS.head_width) / input_size**0.5)
        self.first_bias = nn.Parameter(torch.zeros(task_count, 1, PARAMETERS.head_width))
        self.second = nn.Parameter(torch.randn(task_count, PARAMETERS.head_width, output_size) * 0.01)
        self.second_bias = nn.Parameter(torch.zeros(task_count, 1, output_size))

    def forward(self, samples: Tensor, tasks: slice) -> Tensor:
        hidden = torch.baddbmm(self.first_bias[tasks], samples, self.first[tasks]).relu()
        return torch.baddbmm(self.second_bias[tasks], hidden, self.second[tasks])


class AttentionHeads(nn.Module):
    """A task's query is its trainable matrix Q, weighted by the diagonal matrix K and summed over the columns."""

    k: Tensor

    def __init__(self, structure: ModelStructure, output_size: int) -> None:
        super().__init__()
        column_count = len(structure.encoders)
        self.register_buffer("k", _build_k_diagonals(structure), persistent=False)
        self.q = nn.Parameter(torch.zeros(column_count, column_count, PARAMETERS.shared_width))
        self.layers = TaskLayers(column_count, PARAMETERS.shared_width, output_size)

    def initialize_queries(self, column_vectors: Tensor) -> None:
        self.q.data[:] = column_vectors.repeat(1, PARAMETERS.shared_width // column_vectors.shape[1])

    def forward(self, vectors: Tensor, rows: Tensor, tasks: slice) -> Tensor:
        queries, width = (self.k[tasks, :, None] * self.q[tasks]).sum(1), PARAMETERS.shared_width
        is_masked = _build_target_mask(vectors, tasks) | (vectors == 0).all(2)[:, None]
        attention = (vectors @ queries.T / width).mT.masked_fill(is_masked, MASKED_LOGIT).softmax(2) * ~is_masked
        pooled = (attention @ vectors).transpose(0, 1)
        return self.layers(pooled.gather(1, rows[..., None].expand(-1, -1, width)), tasks)


class LinearHeads(nn.Module):
    def __init__(self, structure: ModelStructure, output_size: int) -> None:
        super().__init__()
        column_count = len(structure.encoders)
        self.layers = TaskLayers(column_count, column_count * PARAMETERS.shared_width, output_size)

    def forward(self, vectors: Tensor, rows: Tensor, tasks: slice) -> Tensor:
        return self.layers(_gather_samples(vectors, rows, tasks), tasks)


class SingleHead(nn.Module):
    """One classifier over the values of all columns: the paper's ablation of multi-task learning."""

    def __init__(self, structure: ModelStructure, output_size: int) -> None:
        super().__init__()
        column_count = len(structure.encoders)
        self.layers = nn.Sequential(
            nn.Linear(column_count * PARAMETERS.shared_width, PARAMETERS.head_width),
            nn.ReLU(),
            nn.Linear(PARAMETERS.head_width, column_count * output_size),
        )

    def forward(self, vectors: Tensor, rows: Tensor, tasks: slice) -> Tensor:
        return self.layers(_gather_samples(vectors, rows, tasks))


def _build_target_mask(vectors: Tensor, tasks: slice) -> Tensor:
    return torch.eye(vectors.shape[1], dtype=torch.bool, device=vectors.device)[tasks]


def _gather_samples(vectors: Tensor, rows: Tensor, tasks: slice) -> Tensor:
    """Concatenate the vectors of each task's `rows`, with zeros for the task's own column."""
    samples = functional.embedding(rows, vectors.flatten(1)).unflatten(2, vectors.shape[1:])
    return (samples * ~_build_target_mask(vectors, tasks)[:, None, :, None]).flatten(2)


def _build_k_diagonals(structure: ModelStructure) -> Tensor:
    """Return tasks x columns."""
    variant, column_count = structure.settings.attention, len(structure.encoders)
    default_weight = {"diagonal": PARAMETERS.target_weight, "target": 0.0}.get(variant, PARAMETERS.other_weight)
    k = torch.full((column_count, column_count), default_weight)
    if variant == "weak_diagonal_fd":
        for left_indexes, right_index in structure.fds:
            k[right_index, list(left_indexes)] = PARAMETERS.fd_weight
    return k.fill_diagonal_(PARAMETERS.target_weight)


def _build_node_features(structure: ModelStructure, cells: IntArray, value_count: int, get_texts: TextLookup) -> Tensor:
    """Return the initial vector of each node. `cells` is rows x columns: each cell's value node, or -1."""
    settings, size = structure.settings, PARAMETERS.node_size
    rng = np.random.default_rng(settings.seed)
    if settings.features == "random":
        features = rng.standard_normal((value_count + len(cells), size))
    elif settings.features == "embdi":
        features = _train_embdi(cells, value_count, rng)
    else:
        texts = _collect_token_texts(structure, get_texts)
        features = hash_trigrams(texts) @ rng.standard_normal((TRIGRAM_BUCKET_COUNT, size))
        if settings.vectors:
            _apply_word_vectors(features, texts.fill_null("").to_pylist(), settings.vectors, rng)
        row_sums = sum(features[column] * (column >= 0)[:, None] for column in cells.T)
        features = np.vstack([features, row_sums / (cells >= 0).sum(1, keepdims=True).clip(1)])
    return functional.normalize(torch.from_numpy(features).float()) * size**0.5


def _collect_token_texts(structure: ModelStructure, get_texts: TextLookup) -> pa.Array:
    arrays = []
    for index, encoder in enumerate(structure.encoders):
        z_scores = encoder.standardize_ids(encoder.token_ids)
        texts = get_texts(index, encoder.token_ids) if z_scores is None else pa.array(z_scores.round(8))
        arrays += [pa.nulls(RESERVED_TOKEN_COUNT, pa.string()), texts.cast(pa.string())]
    return pa.concat_arrays(arrays)


def _apply_word_vectors(features: FloatArray, texts: Sequence[str], path: str, rng: np.random.Generator) -> None:
    """Replace the `features` of each text that has words in the fastText file `path` by their projected mean."""
    words_by_text = [re.findall(r"[^\W_]+", text.lower()) for text in texts]
    vocabulary = {word for words in words_by_text for word in words}
    try:
        with UPath(path).open("r", encoding="utf-8") as file:
            _, size = map(int, file.readline().split())
            projection = rng.standard_normal((size, PARAMETERS.node_size))
            lines = (line.partition(" ") for line in file)
            vector_by_word = {w: np.array(rest.split(), float) @ projection for w, _, rest in lines if w in vocabulary}
    except OSError, ValueError:
        raise InputError(f"model.vectors: {path} is not a readable fastText file in the .vec text format.") from None
    for index, words in enumerate(words_by_text):
        if vectors := [vector_by_word[word] for word in words if word in vector_by_word]:
            features[index] = np.mean(vectors, 0)


def _train_embdi(cells: IntArray, value_count: int, rng: np.random.Generator) -> FloatArray:
    """Train skip-gram with negative sampling on random walks between rows and values."""
    shape = (2, value_count + len(cells), PARAMETERS.node_size)  # the embeddings of centers, then of contexts
    vectors = torch.tensor(rng.standard_normal(shape) / PARAMETERS.node_size, dtype=torch.float32, requires_grad=True)
    if not (cells >= 0).any():
        return vectors[0].detach().numpy()
    optimizer = EagerAdamW([{"params": [vectors]}], lr=PARAMETERS.skip_gram_learning_rate, betas=(0.9, 0.999))
    distances = (torch.arange(PARAMETERS.walk_length)[:, None] - torch.arange(PARAMETERS.walk_length)).abs()
    is_in_window = (distances > 0) & (distances <= PARAMETERS.window_size)
    for walks in torch.from_numpy(_sample_walks(cells, value_count, rng)).split(PARAMETERS.walks_per_step):
        centers, contexts = (functional.embedding(walks, table) for table in vectors)
        negative_nodes = torch.from_numpy(rng.choice(walks.ravel(), PARAMETERS.negative_count))
        negatives = functional.embedding(negative_nodes, vectors[1])
        loss = functional.softplus(-(centers @ contexts.mT)[:, is_in_window]).mean()
        optimizer.zero_grad()
        (loss + PARAMETERS.negative_weight * functional.softplus(centers @ negatives.T).mean()).backward()
        optimizer.step()
    return vectors[0].detach().numpy()


def _sample_walks(cells: IntArray, value_count: int, rng: np.random.Generator) -> IntArray:
    """A null cell leads to a random value of its column, weighted by frequency."""
    walk_count = PARAMETERS.walks_per_step * PARAMETERS.skip_gram_step_count
    edge_rows, edge_columns = np.nonzero(cells >= 0)
    edge_values = cells[edge_rows, edge_columns]
    order = np.argsort(edge_values, kind="stable")  # tokens are numbered by column, so this sorts by column too
    edge_rows, edge_columns, edge_values = edge_rows[order], edge_columns[order], edge_values[order]

    def sample_edges(sorted_keys: IntArray, keys: IntArray) -> IntArray:
        return rng.integers(np.searchsorted(sorted_keys, keys), np.searchsorted(sorted_keys, keys, "right"))

    rows, steps = rng.integers(len(cells), size=walk_count), []
    for _ in range(PARAMETERS.walk_length // 2):
        columns = rng.choice(np.unique(edge_columns), walk_count)
        random_values = edge_values[sample_edges(edge_columns, columns)]
        values = np.where(cells[rows, columns] >= 0, cells[rows, columns], random_values)
        steps += [value_count + rows, values]
        rows = edge_rows[sample_edges(edge_values, values)]
    return np.stack(steps, 1)
