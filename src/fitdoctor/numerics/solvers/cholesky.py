"""Cholesky factorization with diagonal equilibration, which makes it invariant to the scale of each column."""

import numpy as np
from numpy import ndarray
from scipy.linalg import blas, lapack

from fitdoctor.numerics.runtime.blas import factorize_cholesky, factorize_upper
from fitdoctor.numerics.runtime.jit import jit

# A smaller factorization delays KeyboardInterrupt too briefly to justify the overhead of an interruptible call.
_MIN_INTERRUPTIBLE_ORDER = 200


class Cholesky:
    """The Cholesky factorization of `matrix + diag(penalty)`, scaled to a diagonal of `1 + jitter`."""

    def __init__(self, matrix: ndarray, penalty: ndarray | float, jitter: float = 0.0) -> None:
        scaled, self.scale = equilibrate_matrix(np.ascontiguousarray(matrix), matrix.diagonal() + penalty, 1 + jitter)
        self.factor, is_small = scaled.T, len(scaled) < _MIN_INTERRUPTIBLE_ORDER
        self.is_positive_definite = factorize_upper(scaled) if is_small else factorize_cholesky(self.factor)

    def estimate_min_eigenvalue(self) -> float:
        """Estimate the smallest eigenvalue of the scaled matrix, whose mean eigenvalue is 1."""
        return float(lapack.dpocon(self.factor, 1.0, uplo="L")[0]) if self.is_positive_definite else 0.0

    def solve(self, rhs: ndarray) -> ndarray:
        """Solve for the vector `rhs`, or for each of its rows. An unknown whose diagonal entry is 0 is set to 0."""
        if rhs.ndim == 1:
            intermediate = blas.dtrsv(self.factor, rhs * self.scale, lower=True, overwrite_x=True)
            return blas.dtrsv(self.factor, intermediate, lower=True, trans=1, overwrite_x=True) * self.scale
        return lapack.dpotrs(self.factor, (rhs * self.scale).T, lower=True, overwrite_b=True)[0].T * self.scale


@jit
def equilibrate_matrix(matrix: ndarray, diagonal: ndarray, scaled_diagonal: float) -> tuple[ndarray, ndarray]:
    """Return the upper triangle of `matrix` scaled on both sides by `diagonal ** -0.5`, and those factors."""
    scaled, scale = np.empty_like(matrix), np.empty(len(matrix))
    for row in range(len(matrix)):
        scale[row] = 1 / np.sqrt(diagonal[row]) if diagonal[row] > 0 else 0.0
    for row in range(len(matrix)):
        destination, source, factors = scaled[row][row:], matrix[row][row:], scale[row:]
        for column in range(len(destination)):
            destination[column] = source[column] * scale[row] * factors[column]
        destination[0] = scaled_diagonal
    return scaled, scale
