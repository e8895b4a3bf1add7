"""How good can a model get on this table, what holds it back, and what to try next."""

import sys

# The portable form of `lazy import`: this file and the estimators must also run on GPU hosts, which have Python 3.12.
__lazy_modules__ = [
    "fitdoctor.api",
    "fitdoctor.diagnosis.forecasting",
    "fitdoctor.estimators.boosted_trees",
    "fitdoctor.estimators.gradient_descent",
    "fitdoctor.estimators.kernel_approximation",
    "fitdoctor.estimators.kernel_ridge",
    "fitdoctor.estimators.learned_kernel",
    "fitdoctor.estimators.linear_model",
    "fitdoctor.estimators.mercer",
    "fitdoctor.estimators.svm.linear_svc",
    "fitdoctor.estimators.svm.svc",
    "fitdoctor.estimators.svm.svr",
    "fitdoctor.model_selection.cross_validation",
    "fitdoctor.model_selection.curves",
    "fitdoctor.model_selection.search",
]

from fitdoctor.errors import DivergenceError, DriftWarning, InputError, NoOptimumError
from fitdoctor.estimators.boosted_trees import BoostedTreesClassifier, BoostedTreesRegressor
from fitdoctor.estimators.gradient_descent import GradientDescentClassifier, GradientDescentRegressor
from fitdoctor.estimators.kernel_approximation import LandmarkFeatures
from fitdoctor.estimators.kernel_ridge import KernelRidge
from fitdoctor.estimators.learned_kernel import LearnedKernelClassifier, LearnedKernelFeatures, LearnedKernelRegressor
from fitdoctor.estimators.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge
from fitdoctor.estimators.mercer import check_kernel
from fitdoctor.estimators.svm.linear_svc import LinearSVC
from fitdoctor.estimators.svm.svc import SVC
from fitdoctor.estimators.svm.svr import SVR
from fitdoctor.model_selection.cross_validation import cross_val_score, cross_validate
from fitdoctor.model_selection.curves import learning_curve, validation_curve
from fitdoctor.model_selection.search import GridSearchCV

if sys.version_info >= (3, 15):
    from fitdoctor.api import Diagnosis, diagnose, load
    from fitdoctor.diagnosis.forecasting import forecast

__all__ = [
    "SVC",
    "SVR",
    "BoostedTreesClassifier",
    "BoostedTreesRegressor",
    "Diagnosis",
    "DivergenceError",
    "DriftWarning",
    "ElasticNet",
    "GradientDescentClassifier",
    "GradientDescentRegressor",
    "GridSearchCV",
    "InputError",
    "KernelRidge",
    "LandmarkFeatures",
    "Lasso",
    "LearnedKernelClassifier",
    "LearnedKernelFeatures",
    "LearnedKernelRegressor",
    "LinearRegression",
    "LinearSVC",
    "LogisticRegression",
    "NoOptimumError",
    "Ridge",
    "check_kernel",
    "cross_val_score",
    "cross_validate",
    "diagnose",
    "forecast",
    "learning_curve",
    "load",
    "validation_curve",
]
