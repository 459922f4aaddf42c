"""A user's scikit-learn regressors, as compilers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentcert.numerics.seeds import stable_hash
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError


@dataclass(frozen=True)
class OwnRegressors:
    by_modality: Mapping[str, Any]

    def __post_init__(self) -> None:
        for modality, regressor in self.by_modality.items():
            if isinstance(regressor, type) or not all(
                hasattr(regressor, name) for name in ("fit", "predict", "get_params")
            ):
                raise InputError(
                    f'The compiler of "{modality}" is no scikit-learn regressor. '
                    "Pass one, such as Ridge(), to certify_substitution."
                )

    def covers(self, modality: str) -> bool:
        return modality in self.by_modality

    def identity(self) -> dict[str, Any]:
        """Each regressor's class and plain parameters. Nested estimators count by their own."""
        plain = (str, int, float, bool, tuple, type(None))
        return {
            modality: [
                type(r).__name__,
                {k: repr(v) if isinstance(v, plain) else type(v).__name__ for k, v in r.get_params().items()},
            ]
            for modality, r in self.by_modality.items()
        }

    def predict(self, modality: str, features: Floats, coordinates: Floats, new: Floats, seed: int) -> Floats:
        """One fresh copy a coordinate, so single-output regressors work and nothing it had learnt survives."""
        from sklearn.base import clone

        predicted = np.empty((len(new), coordinates.shape[1]))
        for column, target in enumerate(coordinates.T):
            regressor = clone(self.by_modality[modality])
            unseeded = [
                key for key, value in regressor.get_params().items() if key.endswith("random_state") and value is None
            ]
            regressor.set_params(**dict.fromkeys(unseeded, stable_hash(seed, "regressor") % 2**32))
            # Many regressors assume targets of about unit size.
            scale = target.std()
            predicted[:, column] = scale * np.ravel(regressor.fit(features, target / scale).predict(new))
        if not np.isfinite(predicted).all():
            raise InputError(
                f'The compiler of "{modality}" predicted a value that is not finite. Try another regressor.'
            )
        return predicted
