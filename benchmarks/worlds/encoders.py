"""From synthetic states to latents, and the true decoding back."""

import numpy as np


class Space:
    """A world's states as features: numbers, angles on the circle and labels one-hot, each variable in units of its SD.

    Attributes:
        rows: The states of the log that gave the units.
        pace: Each variable's RMS change in one step, in its own units.
        moving: The variables that change in the log.
        owner: Each feature's variable.
    """

    def __init__(self, world, log):
        self.world = world
        self.rows, _, after = log.steps()
        self.pace = np.sqrt(np.mean(world.wrapped(after - self.rows) ** 2, 0))
        self.moving = np.flatnonzero(self.pace > 1e-9)
        widths = world.labels or [1 + (i in world.angles) for i in range(len(self.pace))]
        self.owner = np.repeat(np.arange(len(widths)), widths)
        self._first = np.cumsum(widths) - widths
        self._place = np.arange(len(self.owner)) - self._first[self.owner]
        plain = self._plain(self.rows)
        spread = np.sqrt(self.by_variable(plain.var(0)))
        self._centre, self._unit = plain.mean(0), np.where(spread > 1e-9, spread, 1)[self.owner]

    def _plain(self, x):
        """Features before they are centred and scaled."""
        plain = x[..., self.owner]
        if self.world.labels:
            return (plain == self._place).astype(float)
        for i in self.world.angles:
            plain[..., self._first[i]], plain[..., self._first[i] + 1] = np.cos(x[..., i]), np.sin(x[..., i])
        return plain

    def features(self, x):
        """The features of states."""
        return (self._plain(x) - self._centre) / self._unit

    def states(self, features):
        """The states nearest to features."""
        plain = features * self._unit + self._centre
        if self.world.labels:
            return np.stack([part.argmax(-1) for part in np.split(plain, self._first[1:], -1)], -1).astype(float)
        x = plain[..., self._first]
        for i in self.world.angles:
            x[..., i] = np.arctan2(plain[..., self._first[i] + 1], plain[..., self._first[i]])
        return x

    def by_variable(self, values):
        """Sums over each variable's features."""
        return values @ np.eye(self.owner[-1] + 1)[self.owner]


def rotation(rng, size, width):
    """A random (size, width) matrix with orthonormal rows."""
    return np.linalg.qr(rng.normal(size=(width, size)))[0].T


class Encoder:
    """The latent is the features themselves. Its subclasses share these methods."""

    lookahead = 0

    def __init__(self, space, rng, horizon):
        self.space, self.size = space, len(space.owner)

    def observe(self, states, rng):
        """The latents of episodes, but for their last `lookahead` frames."""
        return self.write(self.space.features(states))

    def write(self, features):
        """The latents that a model gives for the features that it predicts."""
        return features

    def read(self, latents):
        """The true decoding: the features that latents hold."""
        return latents


class Rotated(Encoder):
    """The features, turned into more dimensions."""

    def __init__(self, space, rng, horizon, extra=0):
        super().__init__(space, rng, horizon)
        basis = rotation(rng, self.size + extra, self.size + extra + rng.integers(0, 9))
        self.basis, self.extra_basis = basis[: self.size], basis[self.size :]

    def write(self, features):
        return features @ self.basis

    def read(self, latents):
        return latents @ self.basis.T


class Curved(Rotated):
    """An invertible squashing between two rotations."""

    def __init__(self, space, rng, horizon):
        super().__init__(space, rng, horizon)
        self.inner, self.offset = rotation(rng, self.size, self.size), rng.normal(size=self.size)
        self.sharpness = rng.uniform(1, 4)

    def write(self, features):
        return super().write(np.arcsinh(self.sharpness * features @ self.inner + self.offset))

    def read(self, latents):
        return (np.sinh(np.clip(super().read(latents), -50, 50)) - self.offset) @ self.inner.T / self.sharpness


class Noisy(Rotated):
    """Each frame's features have fresh noise, whose SD is a share of a step's change."""

    def __init__(self, space, rng, horizon):
        super().__init__(space, rng, horizon)
        relative = np.clip(space.pace / (space.rows.std(0) + 1e-12), 0.05, 0.5)
        self.error = rng.uniform(0.02, 0.2) * relative[space.owner]

    def observe(self, states, rng):
        features = self.space.features(states)
        return self.write(features + self.error * rng.normal(size=features.shape))


class Quantised(Noisy):
    """The features are rounded to a grid, with an error of the same SD as `Noisy`'s. Predictions are not rounded."""

    def observe(self, states, rng):
        cell = np.sqrt(12) * self.error
        return self.write(cell * np.round(self.space.features(states) / cell))


class Nuisance(Rotated):
    """The features are mixed with loud drifting numbers that mean nothing, and that the model drops."""

    def __init__(self, space, rng, horizon):
        super().__init__(space, rng, horizon, extra=int(rng.integers(2, 13)))
        self.loudness, self.persistence = rng.uniform(1, 5), rng.choice([0, 0.9, 1])

    def observe(self, states, rng):
        drift = rng.normal(size=(*states.shape[:2], len(self.extra_basis)))
        for t in range(1, drift.shape[1]):
            drift[:, t] = self.persistence * drift[:, t - 1] + np.sqrt(1 - self.persistence**2) * drift[:, t]
        return super().observe(states, rng) + self.loudness * drift @ self.extra_basis


class Blind(Rotated):
    """One moving variable is left out. It is decoded by a quadratic regression on the others."""

    def __init__(self, space, rng, horizon):
        super().__init__(space, rng, horizon)
        self.hidden = space.owner == rng.choice(space.moving)
        self.basis[self.hidden] = 0
        features = space.features(space.rows)
        terms = self._terms(features)
        self.guess = np.linalg.solve(terms.T @ terms + np.eye(terms.shape[1]), terms.T @ features[:, self.hidden])

    def _terms(self, features):
        """A constant, the visible features and their products."""
        seen = np.concatenate([np.ones_like(features[..., :1]), features[..., ~self.hidden]], -1)
        left, right = np.triu_indices(seen.shape[-1])
        return seen[..., left] * seen[..., right]

    def read(self, latents):
        features = super().read(latents)
        features[..., self.hidden] = self._terms(features) @ self.guess
        return features


class Future(Rotated):
    """Beside the features, the latent holds their logged changes over the horizon. A model predicts none of those."""

    def __init__(self, space, rng, horizon):
        super().__init__(space, rng, horizon, extra=horizon * len(space.owner))
        self.lookahead = horizon

    def observe(self, states, rng):
        features, frames = self.space.features(states), states.shape[1] - self.lookahead
        now = features[:, :frames]
        changes = np.concatenate([features[:, k : k + frames] - now for k in range(1, self.lookahead + 1)], -1)
        return self.write(now) + changes @ self.extra_basis

    def peek(self, latents):
        """The changes (n, step, feature) that followed these frames in the log."""
        return (latents @ self.extra_basis.T).reshape(len(latents), self.lookahead, self.size)


# Each kind of encoder, and its percentage of the studies.
ENCODERS = {
    "state": (Encoder, 14),
    "rotated": (Rotated, 18),
    "curved": (Curved, 15),
    "quantised": (Quantised, 12),
    "noisy": (Noisy, 13),
    "nuisance": (Nuisance, 14),
    "blind": (Blind, 5),
    "future": (Future, 9),
}
