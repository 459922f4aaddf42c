"""LeWM and DINO-WM as stable-worldmodel builds them.

Their `rollout` takes its actions differently from one release to the next, so only `encode` and `predict` are called.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcert.errors import InputError
from latentcert.inputs.episodes.values import as_numpy
from latentcert.wrappers.base import Wrapper

_IMAGENET_MEAN, _IMAGENET_SD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LEAST_SD = 1e-8


class _Jepa(Wrapper):
    """A model that was trained on normalised images, standardised columns, and blocks of actions."""

    def _measure(self, dataset: Any, keys: Sequence[str], action_width: int, image_size: int) -> None:
        """Note the mean and SD of each column of the training data, and how many actions make a block."""
        self._size, self._extras, self._scales = image_size, [key for key in keys if key != "action"], {}
        for key in keys:
            try:
                column = as_numpy(dataset.get_col_data(key) if hasattr(dataset, "get_col_data") else dataset[key], key)
            except (KeyError, TypeError, IndexError):
                raise InputError(f'dataset must be the training data, or a dictionary with its "{key}".') from None
            rows = column.reshape(-1, column.shape[-1] if column.ndim > 1 else 1).astype(np.float64)
            rows = rows[~np.isnan(rows).any(axis=1)]
            self._scales[key] = rows.mean(axis=0), np.maximum(rows.std(axis=0), _LEAST_SD)
        components = len(self._scales["action"][0])
        self.stride, left = divmod(action_width, components)
        if left:
            raise InputError(f"The model takes {action_width} numbers a step, which are no actions of {components}.")
        mean, sd = self._scales["action"]
        self._scales["action"] = np.tile(mean, self.stride), np.tile(sd, self.stride)

    def encoder(self, observations: Any) -> Tensor:
        """A frame for each observation: an image, or a dictionary of "pixels" and the model's other columns."""
        with self._seeing(observations, ["pixels", *self._extras], ["pixels"]) as (images, *others):
            mean, sd = (self._tensor(each)[:, None, None] for each in (_IMAGENET_MEAN, _IMAGENET_SD))
            images, shorter = (images / 255 - mean) / sd, min(images.shape[2:])
            if shorter != self._size:
                size = [side * self._size // shorter for side in images.shape[2:]]
                images = torch.nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
            info = {key: self._standardised(key, each)[None] for key, each in zip(self._extras, others, strict=True)}
            return self._encode(info | {"pixels": images[None]})["emb"][0]

    def _encode(self, info: dict[str, Tensor]) -> Any:
        """Call the library's encoder, with no action."""
        return self._module.encode(info)

    def _standardised(self, key: str, values: Tensor) -> Tensor:
        """A column's values in the units of training."""
        mean, sd = map(self._tensor, self._scales[key])
        return (values - mean) / sd

    def _actions(self, actions: Tensor) -> Tensor:
        """Blocks of actions, standardised."""
        actions, width = super()._actions(actions), len(self._scales["action"][0])
        if actions.shape[2] != width:
            raise InputError(
                f"A step of this model is {self.stride} of the environment's, with {width} numbers of action, and it "
                f"got {actions.shape[2]}. Give stride={self.stride} with a log, or simulator=FrameSkip(env, "
                f"{self.stride})."
            )
        return self._standardised("action", actions)


class LeWM(_Jepa):
    """stable-worldmodel's `LeWM`. A frame is one vector.

    Args:
        dataset: The data set that it was trained on, or `{"action": array}` of that. A checkpoint lacks its scale.
        image_size: The shorter side of the images in training.
    """

    def __init__(self, model: Any, dataset: Any, image_size: int = 224) -> None:
        super().__init__(model, "stable-worldmodel's LeWM", "action_encoder.input_dim", "predictor.num_frames")
        self.history = model.predictor.num_frames
        self._measure(dataset, ["action"], model.action_encoder.input_dim, image_size)

    def _next(self, frames: Tensor, actions: Tensor) -> Tensor:
        """Predict from a window of frames, each with the action that leaves it."""
        return self._module.predict(frames, self._module.action_encoder(actions))[:, -1]


class DinoWM(_Jepa):
    """stable-worldmodel's DINO-WM, `PreJEPA`. A frame is its patch tokens, without the action's part of each.

    Args:
        dataset: The data set that it was trained on, or a dictionary of its "action" and any "proprio".
        image_size: The shorter side of the images in training.
    """

    def __init__(self, model: Any, dataset: Any, image_size: int = 224) -> None:
        super().__init__(model, "stable-worldmodel's PreJEPA", "extra_encoders", "history_size")
        if "action" not in model.extra_encoders:
            raise InputError('The model has no "action" among its extra_encoders, so it cannot be rolled out.')
        self.history = model.history_size
        self._measure(dataset, list(model.extra_encoders), model.extra_encoders["action"].in_chans, image_size)

    def cost(self, latents: Any, goals: Any) -> Tensor:
        """The library's cost of a plan: the mean squared distance from the goal, summed over images and columns."""
        squares = (self._tensor(latents) - self._tensor(goals)).square()
        widths = [self._module.extra_encoders[key].emb_dim for key in self._extras]
        images, *columns = squares.tensor_split((squares.shape[2] - np.cumsum(widths[::-1])[::-1]).tolist(), 2)
        return sum((each[:, 0].mean(1) for each in columns), images.mean((1, 2)))

    def _encode(self, info: dict[str, Tensor]) -> Any:
        """Call the library's encoder on every column but the action."""
        return self._module.encode(info, emb_keys=self._extras)

    def _next(self, frames: Tensor, actions: Tensor) -> Tensor:
        """Put each frame's action into its tokens, predict, and take that part out again."""
        encoders = self._module.extra_encoders
        keys, embedded = list(encoders), encoders["action"](actions)
        place = frames.shape[3] - sum(encoders[key].emb_dim for key in keys[keys.index("action") + 1 :])
        embedded = embedded[:, :, None].expand(-1, -1, frames.shape[2], -1)
        tokens = self._module.predict(torch.cat([frames[..., :place], embedded, frames[..., place:]], 3))[:, -1]
        return torch.cat([tokens[..., :place], tokens[..., place + embedded.shape[3] :]], 2)
