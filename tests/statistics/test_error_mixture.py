import numpy as np
import pytest
from scipy.optimize import isotonic_regression

from grimp_ops.statistics.error_mixture import RESIDUAL_EDGES, fit_residual_density


@pytest.mark.parametrize("seed", range(3))
def test_fit_residual_density_equals_the_isotonic_regression_of_the_histogram(seed):
    rng, widths = np.random.default_rng(seed), np.diff(RESIDUAL_EDGES)
    residuals = np.append(rng.normal(0, 0.1, 500), rng.normal(2, 0.1, 30))
    sides = -residuals[residuals <= 0], residuals[residuals > 0]
    counts = np.array([np.histogram(side, RESIDUAL_EDGES)[0] + widths / widths.sum() for side in sides])
    expected = [isotonic_regression(row / widths, weights=widths, increasing=False).x for row in counts / counts.sum()]
    np.testing.assert_allclose(fit_residual_density(residuals, np.ones(len(residuals))), expected, rtol=1e-12)
