import pandas as pd

import grimp_ops
from grimp_ops import Spec


def test_load_graph_returns_hetero_data(tmp_path):
    frame = pd.DataFrame({"a": ["x", "y", "x", None], "b": [1.5, 1.5, 1.5, 2], "c": ["p", "q", "p", "q"]})
    frame.to_parquet(tmp_path / "in.parquet")
    spec = Spec(source=tmp_path / "in.parquet", workdir=tmp_path / "work", fds=["a, b -> c"])
    grimp_ops.clean(spec.source, workdir=spec.workdir, fds=spec.fds, name=spec.name)
    data = grimp_ops.load_graph(spec)
    assert data.validate()
    rows, value_indexes = data["row", "a", "value:a"].edge_index.tolist()
    assert (rows, [data["value:a"].value[index] for index in value_indexes]) == ([0, 1, 2], ["x", "y", "x"])
    assert data["value:b"].value.tolist() == [1.5, 2]
    assert (data["row"].num_nodes, data["fd:a, b"].num_nodes) == (4, 2)
