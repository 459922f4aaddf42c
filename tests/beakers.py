"""A synthetic world of beakers, whose actions are a verb and two of the beakers, and its exact model."""

import itertools
from dataclasses import dataclass

import numpy as np
import polars as pl

VERBS = ("pour", "spill", "swap", "level")


def moved(amounts, verb, source, target):
    """The amounts (n, beakers) after each row's action: pour all or half across, swap the two, or level them."""
    rows, after = np.arange(len(amounts)), amounts.copy()
    a, b = amounts[rows, source], amounts[rows, target]
    flow = np.select([verb == each for each in VERBS], [a, a / 2, a - b, (a - b) / 2])
    after[rows, source] -= flow
    after[rows, target] += flow
    return after


@dataclass
class Beakers:
    """The latent is a random linear mix of the amounts and of three numbers that never change, plus noise."""

    beakers: int = 7
    verbs: tuple = VERBS
    width: int = 16
    noise: float = 0.01
    seed: int = 0

    def __post_init__(self):
        rng = np.random.default_rng([self.seed, 0])
        self.mix = rng.standard_normal((self.beakers + 3, self.width)) / np.sqrt(self.beakers + 3)
        self.every = np.array(list(itertools.product(range(len(self.verbs)), *[range(self.beakers)] * 2)))
        self.marked = rng.permutation(len(self.every)) < len(self.every) // 5

    def play(self, episodes, steps=3, held_out=False, odd=False):
        """A table and its latents. A fifth of the combinations are marked.

        With `held_out`, only test episodes take those. If they are `odd`, they act on the next beaker, not the target.
        """
        rng = np.random.default_rng([self.seed, 1])
        split = np.array(["train", "train", "train", "dev", "test"])[np.arange(episodes) % 5]
        taken = rng.integers(len(self.every), size=(episodes, steps))
        if held_out:
            taken[split != "test"] = rng.choice(np.flatnonzero(~self.marked), taken[split != "test"].shape)
        verb, source, target = np.moveaxis(self.every[taken], -1, 0)
        verb, reached = np.array(self.verbs)[verb], (target + (odd & self.marked[taken])) % self.beakers
        amounts = [rng.uniform(0, 3, (episodes, self.beakers))]
        for step in range(steps):
            amounts.append(moved(amounts[-1], verb[:, step], source[:, step], reached[:, step]))
        amounts = np.stack(amounts, axis=1)
        context = np.repeat(rng.standard_normal((episodes, 1, 3)), steps + 1, axis=1)
        latents = np.concatenate([amounts, context], axis=2) @ self.mix
        latents += self.noise * rng.standard_normal(latents.shape)
        return Episodes(latents, {"verb": verb, "source": source, "target": target}, amounts, split)

    def predictor(self, h, action):
        """The exact model, for one action or for one in each row."""
        amounts = h @ np.linalg.pinv(self.mix)[:, : self.beakers]
        after = moved(amounts, *(np.broadcast_to(action[name], len(h)) for name in ("verb", "source", "target")))
        return h + (after - amounts) @ self.mix[: self.beakers]


@dataclass
class Episodes:
    latents: np.ndarray
    actions: dict
    amounts: np.ndarray
    split: np.ndarray

    def arrays(self):
        return {"representations": self.latents, "actions": self.actions, "states": self.amounts}

    def table(self, flattened=False):
        """The arguments of a study as a table with its own splits, and with one label an action if `flattened`."""
        episodes, frames, beakers = self.amounts.shape
        episode, step = np.divmod(np.arange(episodes * frames), frames)
        led_by = pl.Series(episode * (frames - 1) + step - 1).set(pl.Series(step == 0), None)
        actions = pl.DataFrame({f"action_{name}": each.ravel() for name, each in self.actions.items()})[led_by]
        if flattened:
            actions = actions.select(action=pl.concat_str(pl.all(), separator=" "))
        states = {f"state_{beaker}": self.amounts[..., beaker].ravel() for beaker in range(beakers)}
        table = pl.DataFrame({"episode": episode, "step": step, "split": self.split[episode], **states}).hstack(actions)
        return {"observations": table, "representations": self.latents.reshape(len(table), -1)}
