"""Features of a value's text: its character trigrams, which describe a rare or new value too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from grimp_ops.data.arrays import FloatArray
from grimp_ops.graph.node_ids import NO_NODE, NodeIds
from grimp_ops.model.base import Record, StoredArray
from grimp_ops.model.encoding import RARE_VALUE_TOKEN, ColumnEncoder

type TextLookup = Callable[[int, NodeIds], pa.Array]  # returns the texts of node ids, given their column's index

# A saved model depends on these sizes.
TEXT_FEATURE_SIZE = 16
_TRIGRAM_BITS = 11
TRIGRAM_BUCKET_COUNT = 2**_TRIGRAM_BITS
_TRIGRAM_MULTIPLIER = np.uint32(2654435761)  # Knuth's multiplicative hash
_MAX_TEXT_LENGTH = 64  # characters


@dataclass(frozen=True)
class TextParameters:
    """Heuristic limits on the run time."""

    min_distinct_count: int = 30  # exclusive; a column with fewer values needs only its embeddings
    min_rare_fraction: float = 0.03  # of a column's non-null cells have no embedding
    max_column_count: int = 8
    max_text_count: int = 3000  # values that the SVD is fitted on
    svd_oversampling: int = 6  # dimensions
    svd_iteration_count: int = 2


PARAMETERS = TextParameters()


class TextEncoder(Record):
    """The principal components of one column's trigrams."""

    column_index: int
    projection: StoredArray
    mean: StoredArray

    @classmethod
    def fit_encoders(
        cls, matrix: NodeIds, encoders: Sequence[ColumnEncoder], get_texts: TextLookup, seed: int
    ) -> Iterator[Self]:
        indexes = [
            index
            for index, encoder in enumerate(encoders)
            if not encoder.scaler and encoder.distinct_count > PARAMETERS.min_distinct_count
            if (encoder.encode_tokens(matrix[index]) == RARE_VALUE_TOKEN).sum()
            >= PARAMETERS.min_rare_fraction * encoder.observed_count
        ]
        rng = np.random.default_rng(seed)
        for index in sorted(sorted(indexes, key=lambda i: -len(encoders[i].token_ids))[: PARAMETERS.max_column_count]):
            node_ids = pd.unique(matrix[index][matrix[index] != NO_NODE])
            trigrams = hash_trigrams(get_texts(index, node_ids[:: len(node_ids) // PARAMETERS.max_text_count + 1]))
            projection = _fit_text_projection(trigrams, TEXT_FEATURE_SIZE, rng)
            features = trigrams @ projection
            scale = (features.std(0) + 1e-3) * TEXT_FEATURE_SIZE**0.5
            yield cls(
                column_index=index, projection=(projection / scale).astype(np.float32), mean=features.mean(0) / scale
            )


def encode_text_cells(text_encoders: Sequence[TextEncoder], matrix: NodeIds, get_texts: TextLookup) -> np.ndarray:
    """Return rows x `text_encoders` x TEXT_FEATURE_SIZE. The features of a null cell are arbitrary."""
    features = np.empty((matrix.shape[1], len(text_encoders), TEXT_FEATURE_SIZE), np.float32)
    factorized = [pd.factorize(matrix[encoder.column_index]) for encoder in text_encoders]
    texts = [
        get_texts(e.column_index, ids).cast(pa.string()) for e, (_, ids) in zip(text_encoders, factorized, strict=True)
    ]
    if not texts:
        return features
    trigrams, start = hash_trigrams(pa.concat_arrays(texts)), 0  # one call, since its overhead dominates a few rows
    for index, (encoder, (codes, ids)) in enumerate(zip(text_encoders, factorized, strict=True)):
        features[:, index] = (trigrams[start : start + len(ids)] @ encoder.projection - encoder.mean)[codes]
        start += len(ids)
    return features


def hash_trigrams(texts: pa.Array) -> sp.csr_array:
    """Return texts x TRIGRAM_BUCKET_COUNT. A row has about unit norm, and is zero for a null."""
    prefixes = pc.utf8_lower(pc.utf8_slice_codeunits(texts.cast(pa.string()), 0, _MAX_TEXT_LENGTH))
    padded = pc.binary_join_element_wise(" ", prefixes, " ", "").fill_null("")
    lengths = pc.binary_length(padded).to_numpy()
    data = np.frombuffer(padded.buffers()[2] or b"", np.uint8)[: lengths.sum()].astype(np.uint32)
    hashes = (data[:-2] << 16 | data[1:-1] << 8 | data[2:]) * _TRIGRAM_MULTIPLIER
    counts = np.maximum(lengths - 2, 0)
    ends = np.cumsum(counts)
    starts = np.arange(counts.sum()) + np.repeat(np.cumsum(lengths) - lengths - (ends - counts), counts)
    weights = np.repeat(np.maximum(counts, 1).astype(np.float32) ** -0.5, counts)
    buckets = (hashes[starts] >> 32 - _TRIGRAM_BITS).astype(np.int32)
    return sp.csr_array((weights, buckets, np.append(0, ends)), (len(texts), TRIGRAM_BUCKET_COUNT))


def _fit_text_projection(trigrams: sp.csr_array, size: int, rng: np.random.Generator) -> FloatArray:
    """Return buckets x `size`: the principal directions of the TF-IDF matrix, by a randomized SVD."""
    frequencies = np.bincount(trigrams.indices, minlength=TRIGRAM_BUCKET_COUNT)
    idf = (1 + np.log((1 + trigrams.shape[0]) / (1 + frequencies)).clip(0)) * (frequencies > 0)
    weighted = sp.csr_array(trigrams * idf)
    basis = rng.standard_normal((TRIGRAM_BUCKET_COUNT, size + PARAMETERS.svd_oversampling))
    for _ in range(PARAMETERS.svd_iteration_count):
        basis = _orthonormalize_columns(weighted.T @ (weighted @ basis))
    return idf[:, None] * basis[:, :size]


def _orthonormalize_columns(matrix: FloatArray) -> FloatArray:
    """Return the left singular vectors of `matrix`, by descending singular value."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    singular_values = np.sqrt(np.maximum(eigenvalues, 1e-12 * eigenvalues[-1] + 1e-30))
    return (matrix @ (eigenvectors / singular_values))[:, ::-1]
