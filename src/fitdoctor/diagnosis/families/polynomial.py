"""A linear model on polynomial features."""

from collections.abc import Collection, Mapping
from math import comb

from fitdoctor.diagnosis.families.base import FamilyContext, Variation
from fitdoctor.diagnosis.families.linear import LinearFamily, make_lambda_range
from fitdoctor.diagnosis.families.search_space import Settings, make_degree_range
from fitdoctor.diagnosis.results import RemedyName
from fitdoctor.errors import InputError

_MAX_READABLE_FEATURES = 10  # whose quadratic has 65 terms


class PolynomialFamily(LinearFamily):
    """The linear family on a bounded number of products of up to `degree` features."""

    name = "polynomial"
    complexity_rank = 40
    is_linear = False
    is_baseline = False
    baseline_remedy = "polynomial_features"

    def __init__(self, context: FamilyContext) -> None:
        if context.is_sparse:
            raise InputError("The model 'polynomial' needs dense features, and these are sparse. Try 'kernel'.")
        super().__init__(context)
        # A degree qualifies if all the products of six features stay within the limit on terms.
        factor_count = min(context.feature_count, 6)
        degrees = [d for d in range(2, 13) if comb(factor_count + d, d) <= context.max_polynomial_terms] or [2]
        initial_count = {1: 7, 2: 4}.get(context.feature_count, 2 if context.feature_count <= 30 else 1)
        self.is_opaque = context.feature_count > _MAX_READABLE_FEATURES
        self.label = "polynomial logistic regression" if context.class_count else "polynomial regression"
        self.search_space = (
            make_lambda_range(context, stride=2),
            make_degree_range("degree", tuple(degrees[:initial_count]), (2, degrees[-1])),
        )

    @classmethod
    def is_applicable(cls, context: FamilyContext) -> bool:
        return not context.is_wide and not context.is_sparse and context.class_count <= 10

    def make_transform_variations(
        self, settings: Settings, tuned_settings: Mapping[RemedyName, Settings], tried_remedies: Collection[RemedyName]
    ) -> list[Variation]:
        variations = super().make_transform_variations(settings, tuned_settings, tried_remedies)
        if settings["degree"] == 2:  # degree 1 lies outside the search space
            variations.append(("fewer_features", settings | {"degree": 1}))
        return variations
