"""Stand-ins for a language model on Alchemy's prompts, whose inner workings are known."""

import re
import zlib

import numpy as np

from latentcert.papers.alchemy import CONTAINERS, SCAFFOLDS, AlchemyModel
from latentcert.trajectories.closure.language_model import Reading

_UNDOING = [re.escape(text).replace(r"\{container\}", r"\w+") for text in SCAFFOLDS.values()]


def _undoes(text):
    return any(re.search(pattern, text) for pattern in _UNDOING)


def _noise(text, width):
    return np.random.default_rng(zlib.crc32(text.encode())).standard_normal(width)


class Tracker(AlchemyModel):
    """h2 holds the queried container's state, the one before it, and a context, so every map is exact.

    h1 knows only how many actions there were, so it has geometry and nothing else.
    """

    sites = ["h1", "h2"]
    last_site = "h3"
    weights_digest = "stand-in"
    lexical_embeddings = False
    widths = {"h1": 4, "h2": 9}
    _is_encoder = False

    def identity(self):
        return {"stand-in": type(self).__name__}

    def validate(self, texts, ids):
        pass

    def cost(self, texts):
        return {"trie_tokens": 1, "parameters": 1, "bytes": 4}

    def wants_untrained(self, texts, scale=1.0):
        return False

    def provenance(self):
        return {}

    def history(self, text):
        """The queried container's states, in order."""
        *sentences, query = text.split(". ")[1:]
        container = next(name for name in CONTAINERS if f" {name} " in query)
        states = []
        for sentence in sentences:
            if any(re.fullmatch(pattern, sentence + ".") for pattern in _UNDOING):
                states.append(states[-2])
            elif re.search(rf"\b{container}\b", sentence):
                states.append(self.mentioned(sentence))
        return states

    def mentioned(self, text):
        return self.answers.index(re.findall(rf"\b(?:{'|'.join(self.answers)})\b", text)[-1])

    def represent(self, text):
        states = self.history(text)
        context = _noise(". ".join(text.split(". ")[1:8]), 4)
        drift = len(states) ** 3 * np.ones(4) + context + 0.01 * _noise(text, 4)
        return {"h1": drift, "h2": np.concatenate([np.eye(5)[states[-1]], context])}

    def answer(self, texts, scheduler, ids=None, positions=None):
        rows = [self.represent(text) for text in texts]
        activations = {site: np.array([row[site] for row in rows], np.float32) for site in self.sites}
        return Reading(
            activations,
            5 * activations["h2"][:, :5],
            np.array([_undoes(text) for text in texts], float),
            ["has"] * len(texts),
            2.0**-23,
            [],
        )

    def patch(self, texts, site, vectors, scheduler, positions=None):
        return 5 * vectors[:, :5] if site == "h2" else self.answer(texts, scheduler).logits

    def embed(self, texts, last, scheduler):
        if self.lexical_embeddings:
            return self.answer(texts, scheduler).activations["h2"]
        return np.array([_noise(text, 8) for text in texts])


class Copier(Tracker):
    """Takes the last colour of any action for the answer, whichever container it was about."""

    def history(self, text):
        told = text.split(". ")[8:-1]
        acted = [sentence for sentence in told if re.search(r"\b(dye|ink|paint)\b", sentence)]
        return [*super().history(text)[:1], *map(self.mentioned, acted)]


class Rememberer(Tracker):
    """Its h2 also holds the state before the last action, so undoing is an exact map too."""

    def represent(self, text):
        states, sites = self.history(text), super().represent(text)
        undone = _undoes(text)
        before = np.eye(5)[states[-2]] if len(states) > 1 and not undone else np.zeros(5)
        return sites | {"h2": np.concatenate([sites["h2"], 0.05 * before])}
