import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from grimp_ops import GrimpImputer
from grimp_ops.model.runtime import EagerAdamW
from tests.support.shops import build_parcels, mask_cells

INCOMPLETE, _ = mask_cells(build_parcels(120), 0.1)

RUN_THEN_COMPILE = """
import os, sys, tempfile
import grimp_ops
from tests.support.shops import build_parcels

grimp_ops.GrimpImputer(model={"epochs": 1}).fit_transform(build_parcels(120))
grimp_ops.GrimpImputer(model={"epochs": 1, "architecture": "paper"}).fit_transform(build_parcels(120))
import grimp_ops.model.hetero_data
assert not {"torch._dynamo", "triton"} & set(sys.modules)
assert not [name for name in os.listdir(tempfile.gettempdir()) if name.startswith("torchinductor")]
print("the run has ended", file=sys.stderr, flush=True)

import torch
assert torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
"""


def test_fit_prints_nothing_and_leaves_torch_compile_working(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-W", "always:::torch_geometric.inspector", "-c", RUN_THEN_COMPILE],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith("the run has ended")


@contextmanager
def use_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def expected():
    return GrimpImputer(model={"epochs": 2}).fit_transform(INCOMPLETE)


@pytest.mark.parametrize(
    "enter_mode",
    [torch.no_grad, torch.inference_mode, use_float64, partial(torch.autocast, "cpu"), partial(torch.device, "meta")],
    ids=["no_grad", "inference_mode", "float64", "autocast", "default_device"],
)
def test_fit_ignores_the_torch_mode_of_the_caller(enter_mode, expected, tmp_path):
    random_state = torch.get_rng_state()
    with enter_mode():
        GrimpImputer(model={"epochs": 2}).fit(INCOMPLETE).save(tmp_path)
        actual = GrimpImputer.load(tmp_path).transform(INCOMPLETE)
    assert actual.equals(expected)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_eager_adamw_equals_torch_adamw():
    def optimize_weights(create_optimizer):
        weights = torch.linspace(-1, 1, 20).requires_grad_()
        optimizer = create_optimizer([{"params": [weights], "weight_decay": 0.1}], lr=0.01, betas=(0.9, 0.98))
        for _ in range(5):
            optimizer.zero_grad()
            (weights.sin() ** 2).sum().backward()
            optimizer.step()
        return weights

    assert torch.equal(optimize_weights(EagerAdamW), optimize_weights(partial(torch.optim.AdamW, fused=True)))
