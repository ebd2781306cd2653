import pytest
import torch
from torch.nn.utils import parameters_to_vector

from grimp_ops import Spec
from grimp_ops.graph.table_graph import convert_to_matrix
from grimp_ops.model.inference import select_holdout_cells
from grimp_ops.model.networks.base import NETWORK_REGISTRY, create_network
from grimp_ops.model.trainer import build_model_structure
from tests.support.graphs import build_graph
from tests.support.shops import build_parcels
from tests.support.threads import run_concurrently


@pytest.fixture(scope="module", params=list(NETWORK_REGISTRY))
def structure(request):
    spec = Spec(model={"architecture": request.param})
    graph = build_graph(build_parcels(100), spec)
    matrix = convert_to_matrix(graph.edges.read_shard(0))
    return build_model_structure(graph, matrix, select_holdout_cells(matrix, 0.1, 0), spec, enforces_fds=True)


def test_create_network_gives_the_same_weights_in_concurrent_threads(structure):
    def create_weights():
        return parameters_to_vector(create_network(structure).parameters())

    expected = create_weights()
    assert all(torch.equal(expected, weights) for weights in run_concurrently(create_weights, 16))


def test_get_parameter_groups_exempts_only_biases_and_gates_from_decay(structure):
    network = create_network(structure)
    name_by_parameter = {parameter: name for name, parameter in network.named_parameters()}
    decayed, undecayed = ([name_by_parameter[p] for p in group["params"]] for group in network.get_parameter_groups(1))
    assert undecayed == [name for name in name_by_parameter.values() if name.endswith(("bias", "gates"))]
    assert sorted(decayed + undecayed) == sorted(name_by_parameter.values())
