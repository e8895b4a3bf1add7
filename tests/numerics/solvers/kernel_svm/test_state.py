import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

from fitdoctor.numerics.solvers.kernel_svm.state import DualState, extrapolate_iterate

ROW_COUNT = 300


def make_iterates(seed, epsilon, fraction):
    """Return K, p, a state, and a previous iterate. The move between them is `fraction` of the optimal one."""
    rng = np.random.default_rng(seed)
    matrix = rbf_kernel(rng.normal(size=(ROW_COUNT, 4))) + 0.1 * np.eye(ROW_COUNT)
    coefficients, change = rng.uniform(-1, 1, ROW_COUNT), 0.1 * rng.normal(size=ROW_COUNT)
    coefficients[:30], change[:20] = rng.choice([-1.0, 0.0, 1.0], 30), 0
    change[20:30] = np.copysign(change[20:30], coefficients[20:30])
    change[30:] -= change.sum() / (ROW_COUNT - 30)
    previous = coefficients - change
    linear_term = matrix @ (previous + change / fraction) + epsilon * np.sign(coefficients)
    bounds = np.ones(ROW_COUNT)
    state = DualState(coefficients, linear_term - matrix @ coefficients, -bounds, bounds, epsilon)
    return matrix, linear_term, state, np.array([previous, linear_term - matrix @ previous])


@pytest.mark.parametrize("epsilon", [0.0, 0.01])
@pytest.mark.parametrize("seed", range(5))
def test_extrapolate_keeps_the_constraints_and_the_gradient(seed, epsilon):
    matrix, linear_term, state, previous = make_iterates(seed, epsilon, 0.4)
    start, change = state.coefficients.copy(), state.coefficients - previous[0]
    decreases, free_count = extrapolate_iterate(state, previous)
    assert free_count == ROW_COUNT - 30
    assert_array_equal(previous[0], start)
    assert_array_equal(state.coefficients[:30], start[:30])
    assert np.abs(state.coefficients).max() <= 1
    assert (state.coefficients * start >= 0).all()
    assert state.coefficients.sum() == pytest.approx(start.sum(), abs=1e-12)
    assert_allclose(state.coefficients + decreases, start + change, atol=1e-12)
    assert np.count_nonzero(decreases) < ROW_COUNT / 4
    assert_allclose(state.gradient + matrix @ decreases, linear_term - matrix @ state.coefficients, atol=1e-10)


def test_extrapolate_stops_at_the_optimum_of_the_line():
    _, _, state, previous = make_iterates(0, 0.0, 0.8)
    expected = previous[0] + (state.coefficients - previous[0]) / 0.8
    decreases, _ = extrapolate_iterate(state, previous)
    assert_allclose(state.coefficients + decreases, expected, atol=1e-12)


@pytest.mark.parametrize(("fraction", "has_improved"), [(1.5, True), (2.5, False)])
def test_extrapolate_does_not_move_beyond_the_optimum(fraction, has_improved):
    _, _, state, previous = make_iterates(0, 0.0, fraction)
    start, expected = state.coefficients.copy(), (state.coefficients if has_improved else previous[0]).copy()
    assert not extrapolate_iterate(state, previous)[0].any()
    assert_array_equal(state.coefficients, start)
    assert_array_equal(previous[0], expected)
