import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grimp_ops import GrimpImputer
from grimp_ops.model import message_passing, trainer

ENTITY_COUNT, ROWS_PER_ENTITY = 1500, 4


def build_panel(has_entity_types):
    """Each cell weakly shows the type of its row's entity, so only all cells of its rows together reveal the type."""
    rng = np.random.default_rng(0)
    entities = np.repeat(np.arange(ENTITY_COUNT), ROWS_PER_ENTITY)
    types = rng.integers(0, 4, len(entities))
    types = types[entities] if has_entity_types else types
    columns = {
        f"answer_{index}": np.array(list("abcd"))[
            np.where(rng.random(len(types)) < 0.4, types, rng.integers(0, 4, len(types)))
        ]
        for index in range(4)
    }
    names = np.array([rng.bytes(5).hex() for _ in range(ENTITY_COUNT)])
    table = pd.DataFrame({"entity": names[entities]} | columns)
    is_hidden = rng.random(table.shape) < 0.2
    is_hidden[:, 0] = False
    return table, is_hidden


@pytest.fixture(scope="module")
def fitted_panel():
    table, is_hidden = build_panel(has_entity_types=True)
    return table, is_hidden, GrimpImputer().fit(table.mask(is_hidden))


def test_fit_convolution_raises_accuracy_where_other_rows_reveal_an_entity(fitted_panel, monkeypatch):
    table, is_hidden, imputer = fitted_panel
    monkeypatch.setattr(trainer, "fit_convolution", lambda *_: None)
    accuracy, baseline = (
        (fitted.transform(table.mask(is_hidden)) == table).to_numpy()[is_hidden].mean()
        for fitted in (imputer, GrimpImputer().fit(table.mask(is_hidden)))
    )
    assert accuracy > baseline + 0.015


def test_fit_convolution_returns_none_without_a_gain(monkeypatch):
    table, is_hidden = build_panel(has_entity_types=False)
    monkeypatch.setattr(message_passing, "_screen_key_columns", lambda *arguments: arguments[-2])
    assert GrimpImputer().fit(table.mask(is_hidden)).model_.structure.convolution is None


def test_transform_gives_the_same_answers_after_loading_and_for_fewer_rows(fitted_panel, tmp_path):
    table, is_hidden, imputer = fitted_panel
    imputer.save(tmp_path)
    loaded, masked = GrimpImputer.load(tmp_path), table.mask(is_hidden)
    assert loaded.model_.structure.convolution
    pd.testing.assert_frame_equal(loaded.transform(masked[::7]), imputer.transform(masked)[::7])


def test_compute_means_leaves_out_the_row_itself(fitted_panel):
    table, is_hidden, imputer = fitted_panel
    matrix = imputer.model_._encode_table(pa.Table.from_pandas(table.mask(is_hidden)[:1]))
    value_sums, width = imputer.model_.structure.convolution.value_sums, 64
    first, second = (value_sums.compute_means(matrix, matrix, lambda _, v=v: np.full((1, width), v)) for v in (0, 1))
    assert first - second == pytest.approx(np.full(first.shape, 1 / ROWS_PER_ENTITY), abs=1e-5)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_sample_neighbors_returns_distinct_other_rows_of_the_value(values):
    ids = np.array(values, np.uint64)
    for row, neighbors in enumerate(message_passing.sample_neighbors(ids, seed=0)):
        others = {other for other, value in enumerate(values) if value == values[row] != 0} - {row}
        assert set(neighbors[neighbors >= 0]) <= others
        assert len(set(neighbors[neighbors >= 0])) == min(len(others), len(neighbors))
