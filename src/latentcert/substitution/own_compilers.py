"""A user's scikit-learn regressors and torch modules, as compilers."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.resampling import stable_hash
from latentcert.errors import InputError
from latentcert.inputs.calling import seeded
from latentcert.method import Parts
from latentcert.stored.digests import array_digest, json_digest
from latentcert.substitution.fitting import ResponseChart, fold_parts, own_coordinates
from latentcert.substitution.screening import filled, with_nan
from latentcert.substitution.settings import SubstitutionCell, papers_ranks

Predict = Callable[[Floats], Floats]


@dataclass(frozen=True)
class OwnRegressors:
    """A user's regressors, which stand in for the kernel ridge compilers of some modalities."""

    by_modality: Mapping[str, Any]
    fitted: dict[str, Predict] = field(default_factory=dict)
    """Each fit, by what it was fitted on, so that the one which scored `dev` scores `test`."""

    def __post_init__(self) -> None:
        for modality, regressor in self.by_modality.items():
            is_estimator = all(hasattr(regressor, name) for name in ("fit", "predict", "get_params"))
            if isinstance(regressor, type) or not (is_estimator or _is_module(regressor)):
                raise InputError(
                    f'The compiler of "{modality}" is no scikit-learn regressor and no torch module. '
                    "Pass one, such as Ridge(), to certify_substitution."
                )

    def covers(self, modality: str) -> bool:
        """Whether the user gave a regressor for this modality."""
        return modality in self.by_modality

    def identity(self) -> dict[str, Any]:
        """Each regressor's class and parameters, for the study's digest."""
        return {modality: _described(regressor) for modality, regressor in self.by_modality.items()}

    def description(self) -> str:
        """Which regressor serves which modality, for a methods paragraph."""
        return ", ".join(
            f"for {modality}, {'the torch module ' * _is_module(each)}{type(each).__name__}"
            for modality, each in self.by_modality.items()
        )

    def predict(self, modality: str, features: Floats, coordinates: Floats, new: Floats, seed: int) -> Floats:
        """The chart coordinates of `new` features, by the modality's regressor fitted on these training rows alone."""
        # Many regressors assume targets of about unit size.
        scales, seed = coordinates.std(axis=0), stable_hash(seed, "regressor") % 2**32
        fit = partial(_fitted, self.by_modality[modality], features, coordinates / scales, seed)
        if not len(scales):
            return np.empty((len(new), 0))
        try:
            key = json_digest([modality, array_digest(features), array_digest(coordinates), seed])
            with seeded(seed):
                if key not in self.fitted:
                    self.fitted[key] = fit()
            with seeded(seed):
                predicted = self.fitted[key](new)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f'The compiler of "{modality}" must be a regressor that can be fitted on {len(features)} entities with '
                f"{features.shape[1]} features. Change it, since it said: {error}"
            ) from error
        if not np.isfinite(predicted).all():
            raise InputError(
                f'The compiler of "{modality}" predicted a value that is not finite. Try another regressor.'
            )
        return scales * predicted


def _is_module(value: Any) -> bool:
    """Whether a compiler is a torch module, and not a scikit-learn estimator."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module) and not hasattr(value, "get_params")


def _fitted(regressor: Any, features: Floats, targets: Floats, seed: int) -> Predict:
    """Fit a fresh copy of the regressor for each coordinate, and return the function that predicts them all."""
    if _is_module(regressor):
        from latentcert.substitution.torch_regressor import trained

        return trained(regressor, features, targets, seed)
    from sklearn.base import clone

    copies = []
    for target in targets.T:
        copy = clone(regressor)
        unseeded = [key for key, value in copy.get_params().items() if key.endswith("random_state") and value is None]
        copies.append(copy.set_params(**dict.fromkeys(unseeded, seed)).fit(features, np.ascontiguousarray(target)))
    return partial(_each_predicts, copies)


def _each_predicts(regressors: Sequence[Any], new: Floats) -> Floats:
    """Each regressor's predictions, as one column of an array."""
    return np.column_stack([np.ravel(regressor.predict(new)) for regressor in regressors]).astype(np.float64)


def sampled_coordinates(cell: SubstitutionCell, parts: Parts) -> Bundle:
    """The coordinates that each of the user's regressors gives `dev`, from one panel: the answers it is known by."""
    first = fold_parts(parts, cell.protocol.folds)[0]
    train, responses = first["train"], with_nan(first["train"].arrays["responses"])
    whole = filled(responses, responses)
    coordinates = ResponseChart.of(whole, np.ones(whole.shape[2], bool), *papers_ranks(cell.protocol))(whole)
    sampled = {}
    for modality in cell.live_model.by_modality:
        answers = own_coordinates(cell, train, first["dev"], (modality, 0), coordinates) / coordinates.std(axis=0)
        # Rounding drops the last digits, which differ between machines, and adding zero drops the sign of −0.
        sampled[f"compiler/{modality}"] = answers.round(5) + 0.0
    return Bundle(sampled)


def _described(value: Any) -> Any:
    """An estimator's class and parameters, at any depth, with no memory address in them."""
    if _is_module(value):
        return " ".join(repr(value).split())
    if hasattr(value, "get_params") and not isinstance(value, type):
        return [type(value).__name__, _described(value.get_params(deep=False))]
    if isinstance(value, Mapping):
        return {str(key): _described(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple) or np.ndim(value):
        return [_described(inner) for inner in value]
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
