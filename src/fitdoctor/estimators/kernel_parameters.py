"""The kernel parameters and input validation that the kernel estimators and `check_kernel` have in common."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray
from scipy import sparse

from fitdoctor.errors import NotFiniteError
from fitdoctor.estimators.validation import check_boolean, check_choice, check_finite, check_number, validate_features
from fitdoctor.numerics.design_matrix import make_design_matrix
from fitdoctor.numerics.design_matrix.centering import needs_centering
from fitdoctor.numerics.gpu.devices import get_upload, require_device
from fitdoctor.numerics.kernels.functions import KERNELS, Kernel, NumericKernel, get_kernel_class, make_kernel

_MAX_DEGREE = _MAX_SUBSTRING_LENGTH = 1000
# Setting one of these for a kernel that does not use it is an error. As in scikit-learn, that does not apply to
# gamma, degree and coef0, so that one grid can cross them with several kernels.
_STRICT_PARAMETERS = ("sigma", "k", "decay", "normalize")


@dataclass(kw_only=True, repr=False, eq=False)
class KernelMixin:
    """Adds the kernel parameters, which `SVC` documents, to a scikit-learn estimator."""

    _kernel_names: ClassVar[Collection[str]] = KERNELS

    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    sigma: float | None = None
    coef0: float = 0.0
    k: Any = 3
    decay: float = 0.5
    normalize: bool = True
    device: str = "cpu"

    @property
    def _is_precomputed(self) -> bool:
        return get_kernel_class(self.kernel).input_type == "precomputed"

    def _check_kernel_parameters(self) -> None:
        if not callable(self.kernel):
            check_choice(self, "kernel", self._kernel_names)
        if isinstance(self.gamma, str):
            check_choice(self, "gamma", ("scale", "auto"))
        elif self.gamma is not type(self).gamma:
            check_number(self, "gamma")
        if self.sigma is not None:
            check_number(self, "sigma", exclusive=True)
            if self.gamma != type(self).gamma:
                raise ValueError("Set gamma or sigma, not both: gamma = 1 / (2 * sigma ** 2).")
        check_number(self, "degree", integer=True, max_value=_MAX_DEGREE)
        check_number(self, "coef0", -np.inf, exclusive=True)
        check_number(self, "decay", exclusive=True, max_value=1)
        check_boolean(self, "normalize")
        lengths = np.ravel(self.k)
        has_integers = len(lengths) in (1, 2) and lengths.dtype.kind == "i"
        if not (has_integers and 1 <= lengths[0] <= lengths[-1] <= _MAX_SUBSTRING_LENGTH):
            raise ValueError(
                f"k must be an integer from 1 to {_MAX_SUBSTRING_LENGTH}, or a pair (min_length, max_length) of such "
                f"integers. Got {self.k!r}."
            )
        self._check_unused_parameters()
        require_device(self.device)

    def _check_unused_parameters(self) -> None:
        used_names = get_kernel_class(self.kernel).get_parameter_names()
        for name in _STRICT_PARAMETERS:
            value = getattr(self, name)
            if name not in used_names and not np.array_equal(value, getattr(KernelMixin, name)):
                kernels = [repr(key) for key, kernel in KERNELS.items() if name in kernel.get_parameter_names()]
                raise ValueError(
                    f"{name}={value!r} has no effect with kernel={self.kernel!r}. Remove {name}, or use "
                    f"kernel={' or '.join(kernels)}."
                )

    def _make_kernel(self, gamma: float = 1.0, allow_centering: bool = False) -> Kernel:
        lengths = np.ravel(self.k).tolist()
        parameters: dict[str, Any] = vars(self) | {"gamma": gamma, "k": (lengths[0], lengths[-1])}
        return make_kernel(**parameters, allow_centering=allow_centering, upload=get_upload(self.device))

    def _compute_gamma(self, X: Any, sample_weight: ndarray | None) -> float:
        """Resolve `gamma` and `sigma` to a number, which is 1 for a kernel without gamma."""
        kernel = self._make_kernel()
        if not isinstance(kernel, NumericKernel) or "gamma" not in kernel.get_parameter_names():
            return 1.0
        if self.sigma is not None:
            return 1 / (2 * self.sigma**2)
        if self.gamma in ("auto", None):
            return 1 / X.shape[1]
        if self.gamma != "scale":
            return float(self.gamma)
        weights = np.ones(X.shape[0]) if sample_weight is None else sample_weight
        design = make_design_matrix(X, needs_centering(X))
        offsets, second_moments = np.array(design.compute_column_sums(weights)) / weights.sum()
        with np.errstate(over="ignore", invalid="ignore"):
            scale = kernel.compute_data_scale(design.center + offsets, second_moments - offsets**2)
        if not np.isfinite(scale):
            raise NotFiniteError
        return float(1 / scale) if scale > 0 else 1.0

    def _validate_kernel_input(self, X: Any, *, reset: bool) -> Any:
        """Return X as a finite matrix or, for the kernels that accept them, as an array of strings or objects."""
        kernel_class = get_kernel_class(self.kernel)
        if kernel_class.input_type == "string":
            return _validate_strings(X)
        if kernel_class.input_type == "any" and not sparse.issparse(X) and not _is_numeric_matrix(X):
            return _to_object_array(X)
        X = validate_features(self, X, reset=reset)
        # A finite sum proves that all values are finite, in a fraction of the overhead of scikit-learn's check.
        if not math.isfinite(np.einsum("ij->", X if isinstance(X, ndarray) else X.data[None])):
            check_finite(self, X)
        if kernel_class.requires_nonnegative and X.min() < 0:
            raise ValueError(f"Negative values in data: kernel={self.kernel!r} requires X >= 0, and got {X.min():g}.")
        if kernel_class.input_type == "precomputed" and sparse.issparse(X):
            raise TypeError("Sparse precomputed kernels are not supported. Pass a dense matrix.")
        return X

    def __sklearn_tags__(self) -> Any:
        tags, kernel_class = super().__sklearn_tags__(), get_kernel_class(self.kernel)  # type: ignore[misc]
        tags.input_tags.pairwise = kernel_class.input_type == "precomputed"
        tags.input_tags.sparse = kernel_class.input_type in ("numeric", "any")
        tags.input_tags.string = kernel_class.input_type == "string"
        tags.input_tags.positive_only = kernel_class.requires_nonnegative
        return tags


def _is_numeric_matrix(X: Any) -> bool:
    try:
        return np.asarray(X, float).ndim == 2 and np.asarray(X).dtype.kind not in "US"
    except (TypeError, ValueError):
        return False


def _to_object_array(items: Sequence[Any]) -> ndarray:
    if getattr(items, "ndim", 1) > 1:
        return np.asarray(items)
    return np.fromiter(items, object, len(items))


def _validate_strings(X: Any) -> ndarray:
    strings = np.asarray(X, object)
    strings = strings[:, 0] if strings.ndim == 2 and strings.shape[1] == 1 else strings
    if strings.ndim != 1 or not len(strings):
        raise ValueError(
            f"A string kernel requires a list or a single column of strings, but X has shape {strings.shape}."
        )
    for index, string in enumerate(strings):
        if not isinstance(string, str):
            raise ValueError(f"A string kernel requires strings, but row {index} of X is {string!r}.")
    return strings
