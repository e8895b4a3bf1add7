"""One class per kernel function, and the registry `KERNELS`.

To add a kernel, subclass `Kernel` or `NumericKernel` and register it. Its dataclass fields are filled from the
estimator parameters of the same names.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from threading import Lock
from typing import Any, ClassVar, Literal

import numpy as np
from numpy import ndarray
from scipy import sparse

from fitdoctor.numerics.design_matrix.centering import compute_center, needs_centering
from fitdoctor.numerics.kernels.inputs import (
    CallableInput,
    DenseInput,
    KernelInput,
    LookupInput,
    SparseInput,
    Upload,
    compute_kernel_values,
)
from fitdoctor.numerics.kernels.microkernels import EXPONENTIAL, POWER, KernelTransform
from fitdoctor.numerics.kernels.strings import SubsequenceEvaluator, count_ngrams
from fitdoctor.numerics.runtime.memory import require_memory

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# Outside this range of magnitudes, pairwise values underflow or overflow in float32.
_MIN_FLOAT32_MAGNITUDE, _MAX_FLOAT32_MAGNITUDE = 1e-25, 1e30
# Above this value of gamma * |x|^2 / 2, cancellation corrupts small distances even in float64.
_MAX_EXPANDED_DISTANCE_SCALE = 1e9
# Sparse rows with at most this many columns are converted to dense ones for a GPU. Wider ones stay on the CPU.
_MAX_DENSIFIED_COLUMNS = 1024


@dataclass(frozen=True)
class Kernel(ABC):
    """A kernel function: `transform` applied to the pairwise values of the points from `make_inputs`."""

    input_type: ClassVar[Literal["numeric", "string", "precomputed", "any"]]
    requires_nonnegative: ClassVar[bool] = False
    # Whether the user supplies the values, so that they may violate Mercer's condition.
    is_user_defined: ClassVar[bool] = False

    @classmethod
    def get_parameter_names(cls) -> set[str]:
        """Return the estimator parameters that affect this kernel."""
        return {each.name for each in fields(cls)}

    @property
    def transform(self) -> KernelTransform:
        return KernelTransform()

    @abstractmethod
    def make_inputs(self, batches: Sequence[Any], dtype: Any) -> list[KernelInput]:
        """Prepare batches of rows for evaluation against each other, in `dtype` if the kernel supports it."""

    def has_same_pairwise_values(self, other: "Kernel") -> bool:
        """Return True only if the two kernels can share a `PairwiseCache`."""
        return self == other

    def take_training_rows(self, X: Any, rows: ndarray) -> Any:
        """Return the training set that consists of `rows` of X."""
        return X[rows]

    def compute_matrix(self, X: Any) -> ndarray:
        """Return K(X, X) in float64."""
        [points] = self.make_inputs([X], np.float64)
        return compute_kernel_values(points, points, self.transform)

    def estimate_rounding_error(self, magnitude: float) -> float:
        """Estimate the largest error of a float32 kernel value, for points of this magnitude."""
        return _FLOAT32_EPSILON * magnitude if magnitude > _MIN_FLOAT32_MAGNITUDE else np.inf

    def get_typical_magnitude(self, magnitudes: ndarray) -> float:
        """Return the magnitude that determines the rounding error of a typical kernel value."""
        return float(magnitudes.mean())


@dataclass(frozen=True)
class NumericKernel(Kernel):
    """A kernel on dense or sparse numeric rows. By default, its pairwise values are inner products."""

    input_type = "numeric"
    # Whether its pairwise values are -|x - z|^2 / 2.
    is_distance: ClassVar[bool] = False

    # None keeps the points on the CPU.
    upload: Upload | None = field(default=None, kw_only=True)

    def compute_center(self, X: Any) -> ndarray:
        """Return the origin for `make_input`. A center within the data reduces cancellation."""
        return np.zeros(X.shape[1])

    def make_input(self, X: Any, center: ndarray, dtype: Any) -> KernelInput:
        """Prepare X for evaluation against any other input with the same center, dtype and sparsity."""
        if sparse.issparse(X):
            if not self.upload or X.shape[1] > _MAX_DENSIFIED_COLUMNS:
                return SparseInput.from_csr(X, center, "euclidean" if self.is_distance else "inner_product", dtype)
            require_memory(16 * X.shape[0] * X.shape[1], "A dense copy of X for the GPU", "Use device='cpu'.")
            X = X.toarray()
        points = DenseInput.from_array(X, center, self.is_distance, dtype)
        return self.upload(points) if self.upload else points

    def make_inputs(self, batches: Sequence[Any], dtype: Any, center: ndarray | None = None) -> list[KernelInput]:
        if any(map(sparse.issparse, batches)):
            batches = [sparse.csr_array(batch) for batch in batches]
        center = self.compute_center(batches[0]) if center is None else center
        return [self.make_input(batch, center, dtype) for batch in batches]

    def compute_data_scale(self, means: ndarray, variances: ndarray) -> float:
        """Return 1 / gamma for gamma="scale", from the column statistics: n_features * X.var()."""
        return variances.sum() + len(means) * means.var()


def _compute_data_center(X: Any) -> ndarray:
    return compute_center(X) if needs_centering(X) else np.zeros(X.shape[1])


@dataclass(frozen=True)
class LinearKernel(NumericKernel):
    """x . z, or with `allow_centering`, (x - center) . (z - center), which only changes the intercept of an SVM."""

    allow_centering: bool = False

    def compute_center(self, X: Any) -> ndarray:
        return _compute_data_center(X) if self.allow_centering else super().compute_center(X)


@dataclass(frozen=True)
class PolynomialKernel(NumericKernel):
    """(gamma * x . z + coef0) ** degree"""

    gamma: float
    degree: int
    coef0: float

    def has_same_pairwise_values(self, other: Kernel) -> bool:
        return isinstance(other, PolynomialKernel) and other.upload is self.upload

    @property
    def transform(self) -> KernelTransform:
        return KernelTransform(POWER, float(self.gamma), float(self.coef0), int(self.degree))

    def estimate_rounding_error(self, magnitude: float) -> float:
        with np.errstate(over="ignore"):
            max_value = float(np.float64(self.gamma * magnitude + abs(self.coef0)) ** self.degree)
        return super().estimate_rounding_error(self.degree * max_value)

    def get_typical_magnitude(self, magnitudes: ndarray) -> float:
        # This kernel is not local: a point with a large norm has large values with all other points.
        return float(magnitudes.max())


@dataclass(frozen=True)
class ExponentialKernel(NumericKernel):
    """exp(-gamma * distance^2), for the distance that a subclass defines."""

    gamma: float

    @property
    def transform(self) -> KernelTransform:
        return KernelTransform(EXPONENTIAL, float(self.gamma))

    def estimate_rounding_error(self, magnitude: float) -> float:
        is_in_range = _MIN_FLOAT32_MAGNITUDE < magnitude < _MAX_FLOAT32_MAGNITUDE
        return _FLOAT32_EPSILON * (1 + 4 * self.gamma * magnitude) if is_in_range else np.inf


@dataclass(frozen=True)
class GaussianKernel(ExponentialKernel):
    """exp(-gamma * |x - z|^2), where gamma = 1 / (2 * sigma^2)."""

    is_distance = True

    @classmethod
    def get_parameter_names(cls) -> set[str]:
        return super().get_parameter_names() | {"sigma"}

    def compute_center(self, X: Any) -> ndarray:
        return _compute_data_center(X)

    def make_inputs(self, batches: Sequence[Any], dtype: Any, center: ndarray | None = None) -> list[KernelInput]:
        inputs = super().make_inputs(batches, dtype, center)
        if dtype == np.float64 and self.gamma * inputs[0].compute_magnitudes().max() > _MAX_EXPANDED_DISTANCE_SCALE:
            return [CallableInput(_compute_exact_distances, batch, 2.0 + batch.shape[1]) for batch in batches]
        return inputs


def _compute_exact_distances(left: Any, right: Any) -> ndarray:
    """Return -|x - z|^2 / 2 from coordinate differences, which are free of cancellation."""
    # Importing scipy.spatial is slow, and this case is rare.
    from scipy.spatial.distance import cdist

    return -0.5 * cdist(_to_dense(left), _to_dense(right), "sqeuclidean")


def _to_dense(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


@dataclass(frozen=True)
class ChiSquaredKernel(ExponentialKernel):
    """exp(-gamma * sum((x - z)^2 / (x + z))), for histograms."""

    requires_nonnegative = True

    def make_input(self, X: Any, center: ndarray, dtype: Any) -> KernelInput:
        return SparseInput.from_csr(sparse.csr_array(X), center, "chi2", dtype)

    def compute_data_scale(self, means: ndarray, variances: ndarray) -> float:
        # The chi-squared distance is proportional to the values, and not to their variance.
        return means.sum()


@dataclass(frozen=True)
class StringKernel(Kernel):
    """A kernel on strings, summed over the lengths k[0] to k[1]. With `normalize`, K(x, x) = 1."""

    input_type = "string"

    k: tuple[int, int]
    normalize: bool

    @abstractmethod
    def make_input(self, strings: list[str], dtype: Any) -> KernelInput:
        """Prepare strings for evaluation against each other."""

    def make_inputs(self, batches: Sequence[Any], dtype: Any) -> list[KernelInput]:
        # The batches must have one vocabulary, so they are prepared together.
        points = self.make_input([string for batch in batches for string in batch], dtype)
        return [points.take(np.arange(start, stop)) for start, stop in pairwise(np.cumsum([0, *map(len, batches)]))]


@dataclass(frozen=True)
class SpectrumKernel(StringKernel):
    """The inner product of character n-gram counts."""

    def make_input(self, strings: list[str], dtype: Any) -> KernelInput:
        return SparseInput.from_csr(count_ngrams(strings, *self.k, self.normalize), np.zeros(1), "inner_product", dtype)


@dataclass(frozen=True)
class SubsequenceKernel(StringKernel):
    """The sum of decay ** (length spanned in x + length spanned in z) over all common subsequences.

    See Lodhi et al., "Text Classification using String Kernels", JMLR 2 (2002), 419-444.
    """

    decay: float

    def make_input(self, strings: list[str], dtype: Any) -> KernelInput:
        evaluator = SubsequenceEvaluator(strings, *self.k, self.decay, self.normalize)
        return CallableInput(evaluator, np.arange(len(strings)), evaluator.value_cost)


@dataclass(frozen=True)
class PrecomputedKernel(Kernel):
    """X holds the kernel values of its rows against the training rows."""

    input_type = "precomputed"
    is_user_defined = True

    def make_inputs(self, batches: Sequence[Any], dtype: Any) -> list[KernelInput]:
        return [
            LookupInput(np.ascontiguousarray(batch, np.result_type(batch, dtype)), np.arange(len(batch)))
            for batch in batches
        ]

    def take_training_rows(self, X: Any, rows: ndarray) -> Any:
        if X.shape[0] != X.shape[1]:
            raise ValueError(f"Precomputed matrix must be a square matrix. Input is a {len(X)}x{X.shape[1]} matrix.")
        return X[np.ix_(rows, rows)]


@dataclass(frozen=True)
class CallableKernel(Kernel):
    """A user's function from two batches of rows to their kernel matrix. One thread calls it at a time."""

    input_type = "any"
    is_user_defined = True

    function: Callable[[Any, Any], Any]

    def has_same_pairwise_values(self, other: Kernel) -> bool:
        # Only identity is reliable: the user's class may define `==` or `repr` without its parameters.
        return isinstance(other, CallableKernel) and other.function is self.function

    def make_inputs(self, batches: Sequence[Any], dtype: Any) -> list[KernelInput]:
        lock = Lock()

        def evaluate(left: Any, right: Any) -> ndarray:
            with lock:
                result = self.function(left, right)
            values, expected_shape = np.ascontiguousarray(_to_dense(result), float), (left.shape[0], right.shape[0])
            if values.shape != expected_shape:
                raise ValueError(
                    f"The kernel function returned shape {values.shape}, expected {expected_shape}. It must take two "
                    "batches of rows and return their kernel matrix."
                )
            if not np.isfinite(values).all():
                raise ValueError("The kernel function returned NaN or infinity.")
            return values

        return [CallableInput(evaluate, batch, value_cost=20.0) for batch in batches]


KERNELS: dict[str, type[Kernel]] = {
    "linear": LinearKernel,
    "poly": PolynomialKernel,
    "rbf": GaussianKernel,
    "chi2": ChiSquaredKernel,
    "spectrum": SpectrumKernel,
    "subsequence": SubsequenceKernel,
    "precomputed": PrecomputedKernel,
}


def get_kernel_class(kernel: Any) -> type[Kernel]:
    """Return the class for a name in `KERNELS`, and `CallableKernel` for any other value."""
    return KERNELS.get(kernel, CallableKernel) if isinstance(kernel, str) else CallableKernel


def make_kernel(kernel: str | Callable[[Any, Any], Any], **parameters: Any) -> Kernel:
    """Create a kernel from its name or a callable, with those of `parameters` that it uses."""
    if callable(kernel):
        return CallableKernel(kernel)
    kernel_class = KERNELS[kernel]
    return kernel_class(
        **{each.name: parameters[each.name] for each in fields(kernel_class) if each.name in parameters}
    )
