"""A scikit-learn transformer that imputes missing values."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from iwae_dist.api.functions import train_in_memory
from iwae_dist.api.tables import DEFAULT_K


class IWAEImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Trains the `tabular` preset on the observed cells. It writes no files and prints nothing.

    options: settings over the preset, as for `iwae_dist.train`
    k: importance samples for each row
    sample_posterior: impute samples, for multiple imputation, in place of means
    random_state: seeds the training and the imputation

    A DataFrame returns as one, with its index and dtypes. After `fit`, `model_` is the trained model.
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        k: int = DEFAULT_K,
        sample_posterior: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.options, self.k, self.sample_posterior, self.random_state = options, k, sample_posterior, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        self.random_state_ = check_random_state(self.random_state)
        self.seed_ = self.random_state if isinstance(self.random_state, int) else int(self.random_state_.randint(2**31))
        self.model_ = train_in_memory(
            "tabular", {"seed": self.seed_, **(self.options or {})}, self._validate(X, reset=True)
        )
        return self

    def transform(self, X: Any) -> Any:
        """With `sample_posterior`, each call gives new samples."""
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        if self.sample_posterior:
            return self.model_.impute(X, k=self.k, seed=int(self.random_state_.randint(2**31)), num_imputations=1)[0]
        return self.model_.impute(X, k=self.k, seed=self.seed_)

    def _validate(self, X: Any, reset: bool) -> Any:
        if isinstance(X, pd.DataFrame):
            # Output names follow the order of `fit`, so columns that are merely permuted return to it.
            if not reset and set(names := getattr(self, "feature_names_in_", [])) == set(X.columns):
                X = X[list(names)]
            return validate_data(self, X, reset=reset, skip_check_array=True)
        dtype = [np.float64, np.float32]
        return validate_data(
            self, X, reset=reset, dtype=dtype, ensure_all_finite="allow-nan", ensure_min_samples=1 + reset
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.non_deterministic = True, self.sample_posterior
        return tags
