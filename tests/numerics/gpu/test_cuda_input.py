import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel

from fitdoctor.numerics.gpu.devices import get_upload
from fitdoctor.numerics.kernels.functions import make_kernel
from fitdoctor.numerics.kernels.inputs import compute_kernel_values

pytestmark = pytest.mark.usefixtures("cuda")


def make_gpu_inputs(name, batches, dtype, **parameters):
    kernel = make_kernel(name, upload=get_upload("cuda"), **parameters)
    inputs = kernel.make_inputs(batches, dtype)
    assert all(points.is_on_gpu for points in inputs)
    return *inputs, kernel.transform


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize(("name", "column_count"), [("rbf", 1), ("rbf", 50), ("rbf", 130), ("poly", 7), ("linear", 20)])
def test_values_and_products_match_scikit_learn(name, column_count, dtype, tolerance):
    rng = np.random.default_rng(0)
    batches = [rng.normal(size=(row_count, column_count)) for row_count in (200, 333)]
    parameters = {"gamma": 0.7 / column_count, "degree": 3, "coef0": 0.3}
    left, right, transform = make_gpu_inputs(name, batches, dtype, **parameters)
    for left_count, right_count in [(1, 1), (131, 257), (64, 128)]:
        rows, columns = rng.permutation(200)[:left_count], rng.permutation(333)[:right_count]
        expected = pairwise_kernels(*batches, name, filter_params=True, **parameters)
        atol, expected = tolerance * np.abs(expected).max(), expected[np.ix_(rows, columns)]
        assert_allclose(compute_kernel_values(left.take(rows), right.take(columns), transform), expected, 0, atol)
        coefficients, sums = rng.normal(size=(3, left_count)), np.ones((3, right_count))
        right.take(columns).add_products(left.take(rows), transform, coefficients, sums)
        assert_allclose(sums, 1 + coefficients @ expected, 0, 3 * atol * left_count**0.5)


def test_results_do_not_depend_on_the_transfer_size(monkeypatch):
    monkeypatch.setattr("fitdoctor.numerics.gpu.inputs._MAX_TRANSFER_VALUES", 1000)
    monkeypatch.setattr("fitdoctor.numerics.gpu.inputs._MAX_LAUNCH_VALUES", 1000)
    rng = np.random.default_rng(0)
    X, factor, out_rows = rng.normal(size=(90, 3)), rng.normal(size=(90, 90)), rng.permutation(90)
    points, transform = make_gpu_inputs("rbf", [X], np.float64, gamma=0.5)
    values, features, sums = np.full((90, 90), np.nan), np.full((90, 90), np.nan), np.zeros((2, 90))
    points.store_values(points, transform, values, out_rows)
    points.store_projected_values(points, transform, factor, features)
    points.add_products(points, transform, factor[:2], sums)
    expected = rbf_kernel(X, gamma=0.5)
    assert_allclose(values[out_rows], expected, atol=1e-12)
    assert_allclose(features, expected @ factor, atol=1e-12)
    assert_allclose(sums, factor[:2] @ expected, atol=1e-12)


def test_points_beyond_the_gpu_memory_raise_memory_error(monkeypatch):
    monkeypatch.setattr("fitdoctor.numerics.gpu.inputs.get_table_width", lambda _: 10**11)
    with pytest.raises(MemoryError, match=r"1,200\.0 GB of GPU memory.*device='cpu'"):
        make_gpu_inputs("rbf", [np.eye(3)], np.float32, gamma=1.0)


def test_empty_sets_of_points_add_nothing():
    points, transform = make_gpu_inputs("rbf", [np.eye(3)], np.float32, gamma=1.0)
    empty, sums = points.take(np.empty(0, int)), np.ones((1, 3))
    points.add_products(empty, transform, np.empty((1, 0)), sums)
    empty.add_products(points, transform, np.ones((1, 3)), np.empty((1, 0)))
    assert_array_equal(sums, 1)
    assert compute_kernel_values(points, empty, transform).shape == (3, 0)


def test_gaussian_value_is_zero_where_the_distance_overflows():
    left, right, transform = make_gpu_inputs("rbf", [10 * np.eye(3), np.full((1, 3), 1e38)], np.float32, gamma=1.0)
    assert_array_equal(compute_kernel_values(left, right, transform), 0)
