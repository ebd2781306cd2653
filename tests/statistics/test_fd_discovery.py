import pyarrow as pa

from grimp_ops.profile.inference import infer_profiles
from grimp_ops.spec import Spec
from grimp_ops.statistics.fd_discovery import discover_fds
from tests.support.detection import TOWNS, build_addresses, replace_values, sample_values


def discover_fd_names(columns, **settings):
    table, spec = pa.table(columns), Spec(**settings)
    return {str(fd) for fd in discover_fds(table, infer_profiles(table, spec), spec, len(table))}


def test_discover_fds_tolerates_errors():
    table = build_addresses(1000, 40)
    noisy = replace_values(table["town"], dict(zip(range(0, 990, 33), sample_values(TOWNS, 30), strict=True)))
    assert discover_fd_names({"zip": table["zip"], "town": noisy}) == {"zip -> town"}


def test_discover_fds_finds_composite_left_side():
    town, weight = sample_values(range(8), 600), sample_values(range(3), 600, seed=1)
    fee = [(3 * a + 5 * b) % 4 for a, b in zip(town, weight, strict=True)]
    assert "town, weight -> fee" in discover_fd_names({"town": town, "weight": weight, "fee": fee})


def test_discover_fds_ignores_keys_and_nearly_constant_columns():
    table = {
        "key": list(range(1000)),
        "near_key": [*range(995), *range(5)],
        "constant": ["x"] * 1000,
        "dominated": sample_values(["yes", "no"], 1000, probabilities=[0.99, 0.01]),
        "town": sample_values(TOWNS, 1000, seed=1),
        "zip": sample_values(range(300), 1000, seed=2),
    }
    assert discover_fd_names(table) == set()


def test_discover_fds_handles_wide_table():
    columns = {f"c{index}": sample_values(range(6), 300, seed=index) for index in range(400)}
    assert discover_fd_names(columns | {"half": [value // 2 for value in columns["c7"]]}) == {"c7 -> half"}


def test_discover_fds_obeys_spec():
    table = build_addresses(400, 16)
    assert "zip -> town" in discover_fd_names(table)
    assert "zip -> town" not in discover_fd_names(table, fds=["zip -> town"])
    assert discover_fd_names(table, detect={"discover_fds": False}) == set()
