"""A user's scikit-learn regressors, as compilers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentcert.numerics.seeds import stable_hash
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError
from latentcert.substitution.fitting import own_coordinates
from latentcert.substitution.model import ResponseChart
from latentcert.substitution.settings import SubstitutionCell
from latentcert.work.digests import array_digest, json_digest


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
        return {modality: _described(regressor) for modality, regressor in self.by_modality.items()}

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


def answers_digest(cell: SubstitutionCell, train: Bundle, dev: Bundle) -> str | None:
    """Parameters do not show the code in a regressor, so it is also known by its first coordinate of `dev`.

    One that answers differently each time cannot be known so.
    """
    _, coordinates = ResponseChart.of(train.arrays["responses"], cell.protocol.basis_rank, cell.protocol.chart_rank)
    target = coordinates[:, :1]
    digests = {}
    for modality in cell.live_model.by_modality:
        twice = [own_coordinates(cell, train, dev, (modality, 0), target) / target.std(axis=0) for _ in range(2)]
        # Rounding drops the last digits, which differ between machines, and adding zero drops the sign of −0.
        first, second = (array_digest(answers.round(5) + 0.0) for answers in twice)
        if first == second:
            digests[modality] = first
    return json_digest(digests) if digests else None


def _described(value: Any) -> Any:
    """An estimator's class and parameters, at any depth, with no memory address in them."""
    if hasattr(value, "get_params") and not isinstance(value, type):
        return [type(value).__name__, _described(value.get_params(deep=False))]
    if isinstance(value, Mapping):
        return {str(key): _described(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple) or np.ndim(value):
        return [_described(inner) for inner in value]
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
