"""The design matrix interface, and the fused loss and gradient pass that the in-memory implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.design_matrix.rows import (
    DenseRows,
    ShortRows,
    SparseRows,
    accumulate_tile_gradient,
    compute_tile_scores,
)
from fitdoctor.numerics.distributed.partitions import Merge, add_summaries
from fitdoctor.numerics.losses import SQUARED, Loss, evaluate_tile
from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_sum

type ExpandCoefficients = Callable[[ndarray], ndarray]


@dataclass(eq=False, repr=False)
class DesignMetadata:
    """The description of a design matrix without its rows, which is cheap to send between processes."""

    row_count: int
    column_count: int
    center: ndarray
    fit_intercept: bool
    is_dense: bool
    # Estimated nanoseconds on one core for `evaluate` with one output, and for one row of a Gram matrix.
    pass_cost: float
    gram_row_cost: float


class DesignMatrix(DesignMetadata, ABC):
    """The matrix A = [X - center, 1], which is never materialized.

    `center` lies within the data, which keeps large offsets out of every sum. Without an intercept, `center` and the
    last column are 0. Coefficients have shape (output_count, column_count + 1), and end with the intercept.
    """

    is_in_memory: bool
    # The size of the largest Hessian that a solver should form.
    max_hessian_entries = 4e7

    @abstractmethod
    def map_reduce(self, function: Callable[..., Any], loss: Any, *arguments: Any, merge: Merge = add_summaries) -> Any:
        """Merge `function(design, loss, *arguments)` over the partitions, each as an in-memory design matrix."""

    @abstractmethod
    def evaluate(self, loss: Any, coefficients: ndarray) -> tuple[float, ndarray]:
        """Return the total loss at the scores `coefficients @ A.T` and its gradient, in one pass."""

    def reduce_columns(self) -> tuple[Self, ExpandCoefficients]:
        """Return an equivalent design matrix with fewer columns, or `self`, and the map from its coefficients back.

        The equivalence holds under an L2 penalty, where the optimal coefficients lie in the row space of X - center.
        """
        return self, lambda coefficients: coefficients

    def unpack_coefficients(self, coefficients: ndarray) -> tuple[ndarray, ndarray]:
        """Return the feature coefficients and the intercepts for the uncentered X."""
        weights = np.ascontiguousarray(coefficients[:, :-1])
        # For a wide model, `@` would wake BLAS threads, which would spin-wait into the next fit.
        return weights, self.fit_intercept * coefficients[:, -1] - np.einsum("ij,j", weights, self.center)


class InMemoryDesignMatrix(DesignMatrix):
    """A design matrix with random access to its rows. It is its own only partition."""

    is_in_memory = True
    # The DenseRows or SparseRows that compiled loops read.
    row_major: Any

    @abstractmethod
    def take(self, row_indices: ndarray) -> "InMemoryDesignMatrix":
        """Return the selected rows, with the same center."""

    @abstractmethod
    def take_columns(self, column_indices: ndarray) -> "InMemoryDesignMatrix":
        """Return the selected columns, whose indices are ascending."""

    @abstractmethod
    def get_columns(self, column_indices: ndarray) -> Any:
        """Return (X - center)[:, column_indices].T in float64, as DenseRows or SparseRows."""

    @abstractmethod
    def get_dense_rows(self, start: int, stop: int) -> ndarray:
        """Return (X - center)[start:stop] as an array."""

    @abstractmethod
    def evaluate(self, loss: Loss, coefficients: ndarray, scores: ndarray | None = None) -> tuple[float, ndarray]:
        """Return the total loss and its gradient, and store the scores in `scores` if it is passed."""

    @abstractmethod
    def compute_gram(
        self,
        row_indices: ndarray | None = None,
        sqrt_weights: ndarray | None = None,
        extra_columns: ndarray | None = None,
        use_float32: bool = False,
    ) -> ndarray:
        """Return B.T @ B, where B is [A, extra_columns.T][row_indices] with its rows scaled by `sqrt_weights`.

        `row_indices` are ascending. `sqrt_weights` has shape (copy_count, len(row_indices)); with several copies, B
        is their horizontal concatenation. `use_float32` permits products in single precision.
        """

    @abstractmethod
    def compute_column_sums(self, weights: ndarray) -> tuple[ndarray, ndarray]:
        """Return the weighted sums of the columns of X - center, and of their squares."""

    @abstractmethod
    def compute_squared_norms(self) -> ndarray:
        """Return the squared norm of each row as it is stored in `row_major`."""

    def estimate_leverages(self) -> ndarray | None:
        """Return each row's squared norm relative to a typical row's, at least 1, or None if no Hessian is sampled.

        The columns are scaled robustly, so an outlier or a value in a rare column gives its row a large leverage.
        """
        return None

    def get_metadata(self) -> DesignMetadata:
        return DesignMetadata(*(getattr(self, field.name) for field in fields(DesignMetadata)))

    def map_reduce(self, function: Callable[..., Any], loss: Any, *arguments: Any, merge: Merge = add_summaries) -> Any:
        return function(self, loss, *arguments)

    def compute_scores(self, loss: Loss, coefficients: ndarray) -> ndarray:
        """Return coefficients @ A.T."""
        scores = np.empty((len(coefficients), self.row_count))
        self.evaluate(loss, coefficients, scores)
        return scores

    def multiply_transposed(self, vectors: ndarray) -> ndarray:
        """Return vectors @ A, as the gradient at 0 of the squared loss with targets -vectors."""
        zeros = np.zeros((len(vectors), self.column_count + 1))
        return self.evaluate(Loss(SQUARED, -vectors, np.ones(self.row_count)), zeros)[1]

    def _run_fused_pass(
        self,
        rows: DenseRows | ShortRows | SparseRows,
        loss: Loss,
        coefficients: ndarray,
        scores: ndarray | None,
        tile_size: int,
        scratch_shape: tuple[int, int],
    ) -> tuple[float, ndarray]:
        """Implement `evaluate` in parallel."""
        output_count, weights, transpose = len(coefficients), coefficients[:, :-1], isinstance(rows, SparseRows)
        is_vector = output_count == 1 and not isinstance(rows, ShortRows)
        weights = weights[0] if is_vector else (weights.T if transpose else weights).copy()
        model = (weights, self.fit_intercept * coefficients[:, -1])
        scores = np.empty((0, 0)) if scores is None else scores
        result_size = coefficients.size + 1

        def evaluate_range(start: int, stop: int) -> ndarray:
            result = np.zeros(result_size)
            out = (result[: weights.size].reshape(weights.shape), result[weights.size :])
            _accumulate_loss_gradient(rows, loss, start, stop, tile_size, model, scores, np.empty(scratch_shape), out)
            return result

        row_cost = self.pass_cost * (2 + output_count) / (3 * self.row_count)
        result = parallel_sum(evaluate_range, self.row_count, row_cost, result_size)
        weight_gradient, gradient = result[: weights.size].reshape(weights.shape), np.empty_like(coefficients)
        gradient[:, :-1] = weight_gradient.T if transpose else weight_gradient
        gradient[:, -1] = self.fit_intercept * result[weights.size : -1]
        return float(result[-1]), gradient


@jit
def _accumulate_loss_gradient(
    rows: Any,
    loss: Loss,
    start: int,
    stop: int,
    tile_size: int,
    model: tuple[ndarray, ndarray],
    scores: ndarray,
    scratch: ndarray,
    out: tuple[ndarray, ndarray],
) -> None:
    """Add the gradient and the loss of rows `start:stop` to `out`, reading each tile twice while it is in cache.

    out[0] is the gradient of the weights. out[1] is the gradient of the intercepts, followed by the loss.
    """
    weights, intercepts = model
    weight_gradient, totals = out
    output_count = len(intercepts)
    tile_scores, derivatives = np.empty((output_count, tile_size)), np.empty((output_count, tile_size))
    loss_scratch = np.empty((2, tile_size))
    for tile_start in range(start, stop, tile_size):
        count = min(tile_size, stop - tile_start)
        compute_tile_scores(rows, tile_start, count, weights, tile_scores, scratch)
        for output in range(output_count):
            for row in range(count):
                tile_scores[output, row] += intercepts[output]
            if len(scores):
                output_scores = scores[output][tile_start:]
                for row in range(count):
                    output_scores[row] = tile_scores[output, row]
        totals[output_count] += evaluate_tile(loss, tile_start, count, tile_scores, derivatives, loss_scratch)
        for output in range(output_count):
            total = 0.0
            for row in range(count):
                total += derivatives[output, row]
            totals[output] += total
        accumulate_tile_gradient(rows, tile_start, count, derivatives, weight_gradient, scratch)


@jit
def fill_upper_triangle(matrix: ndarray) -> ndarray:
    """Copy the lower triangle of `matrix` to its upper triangle in cache-sized blocks, and return it."""
    for block_start in range(0, len(matrix), 16):
        for row in range(block_start, len(matrix)):
            for column in range(block_start, min(block_start + 16, row)):
                matrix[column, row] = matrix[row, column]
    return matrix
