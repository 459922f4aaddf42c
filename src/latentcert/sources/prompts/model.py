"""A Hugging Face causal language model as a subject of closure. Torch is imported only on first use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcert.closure.live_model import Reading
from latentcert.models.language.job import Job
from latentcert.models.language.trie import build_trie, shards
from latentcert.schema.base import Array, Json
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError, missing_extra
from latentcert.sources.prompts.jobs import JobMaker, Place, places
from latentcert.sources.prompts.settings import ModelSettings
from latentcert.work.scheduler import Scheduler

if TYPE_CHECKING:
    from latentcert.models.language.borrowed import Borrowed
    from latentcert.models.language.checkpoint import Checkpoint
    from latentcert.models.language.runner import Runner

_DEFAULT_DEPTHS = (0.1, 0.43, 0.77, 1.0)
_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_EMBEDDED_ROWS = 8192
_HOOKED = (
    "The loaded model has hooks or a replaced forward method. They run, but the study's digest does not "
    "cover them: after changing one, use a new out folder."
)


class PromptModel:
    """Captures, asks and patches. `loaded` is a (model, tokenizer) to use in place of `settings.model`."""

    def __init__(self, settings: ModelSettings, answers: Sequence[str], loaded: tuple[Any, Any] | None = None) -> None:
        self.settings, self.answers, self._loaded = settings, list(answers), loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self.answers, self._loaded)

    @cached_property
    def _model(self) -> "Checkpoint | Borrowed":
        try:
            import_module("torch")
            import_module("transformers")
        except ImportError as error:
            raise missing_extra("lm", "Running a language model") from error
        from latentcert.models.language.borrowed import Borrowed
        from latentcert.models.language.checkpoint import Address, Checkpoint

        if self._loaded:
            return Borrowed(*self._loaded)
        return Checkpoint(Address(self.settings.model, self.settings.revision, self.settings.dtype))

    @cached_property
    def _own_runner(self) -> "Runner | None":
        from latentcert.models.language.runner import Runner

        return Runner(self._loaded[0]) if self._loaded else None

    @cached_property
    def _jobs(self) -> JobMaker:
        return JobMaker(self.settings, self._model.tokenizer, self._config)

    @property
    def _config(self) -> Any:
        return self._model.config.get_text_config()

    @property
    def last_site(self) -> str:
        return f"h{self._config.num_hidden_layers}"

    @property
    def sites(self) -> list[str]:
        """In order of depth."""
        if self.settings.sites:
            depths = {self._depth(site) for site in self.settings.sites}
        else:
            depths = {max(1, round(share * self._config.num_hidden_layers)) for share in _DEFAULT_DEPTHS}
        return [f"h{depth}" for depth in sorted(depths)]

    def _depth(self, site: str) -> int:
        if site not in (f"h{depth}" for depth in range(self._config.num_hidden_layers + 1)):
            raise InputError(f'"{self.settings.model}" has no site "{site}". Choose from "h0" to "{self.last_site}".')
        return int(site[1:])

    @property
    def weights_digest(self) -> str:
        return self._model.digests["weights"]

    def identity(self) -> dict[str, Json]:
        """Everything that results depend on, by content."""
        asked = {"chat_template", "thinking", "prefix", "answer_prefix", "position"}
        resolved = {"dtype": self._model.dtype, "sites": self.sites, "answers": list(self.answers)}
        return {**self._model.digests, **resolved, **self.settings.model_dump(include=asked)}

    def provenance(self) -> dict[str, str]:
        return {
            "model": self.settings.model,
            "revision": self._model.revision or "local",
            "dtype": self._model.dtype,
            **{library: metadata.version(library) for library in ("torch", "transformers", "tokenizers")},
        }

    def notes(self) -> list[str]:
        return [_HOOKED] if self._model.hooked else []

    def validate(self, texts: Sequence[str], ids: Sequence[object]) -> None:
        """Refuse what the model cannot read or answer, without loading its weights."""
        self._capture(texts, places(texts, ids))

    def cost(self, texts: Sequence[str]) -> dict[str, int]:
        """Tokens to compute with and without sharing, and the model's size, without loading its weights."""
        prompts = self._jobs.encoder.encode(texts)
        return {
            "tokens": sum(map(len, prompts)),
            "trie_tokens": sum(len(build_trie(prompts[rows])) for rows in shards(prompts)),
            "parameters": self._model.parameters,
            "width": self._config.hidden_size,
        }

    def answer(self, texts: Sequence[str], scheduler: Scheduler, ids: Sequence[object] | None = None) -> Reading:
        place = places(texts, ids)
        job = self._capture(texts, place)
        activations = {site: np.empty((len(job), self._config.hidden_size), np.float32) for site in self.sites}
        logits, mass = np.empty(job.answers.shape, np.float32), np.empty(len(job), np.float32)
        reasons = set()
        for rows, result in self._map(job, shards(job.prompts), scheduler, f"Reading {len(job):,} prompts"):
            for name, values in (activations | {"logits": logits}).items():
                values[rows] = self._finite(result.arrays[name], name, place, rows.start)
            mass[rows] = result.arrays["mass"]
            reasons.add(result.facts["plain"])
        notes = [f"The plain forward pass was used, because {why}." for why in sorted(reasons - {None})]
        final_tokens = self._jobs.encoder.final_tokens(job.prompts)
        return Reading(activations, logits, mass, final_tokens, _EPSILON[self._model.dtype], notes)

    def patch(self, texts: Sequence[str], site: str, vectors: Array, scheduler: Scheduler) -> Array:
        depth, shape = self._depth(site), (len(texts), self._config.hidden_size)
        if vectors.shape != shape:
            raise InputError(f"The patch at {site} has shape {vectors.shape}. Give one a prompt: {shape}.")
        place = places(texts)
        job = self._jobs.job(texts, self.answers, place)
        job = replace(job, patch_depth=depth, vectors=np.asarray(vectors, np.float32))
        logits = np.empty(job.answers.shape, np.float32)
        cuts = shards(job.prompts, job.position, patched=True) if job.asks else []
        for rows, result in self._map(job, cuts, scheduler, f"Patching {site}"):
            name = f"logits after a patch at {site}"
            logits[rows] = self._finite(result.arrays["logits"], name, place, rows.start)
        return logits

    def embed(self, texts: Sequence[str], last: int, scheduler: Scheduler) -> Array:
        if last < 1:
            raise InputError(f"A prompt's last {last} tokens have no mean. Ask for at least one.")
        tails = [prompt[-last:] for prompt in self._jobs.job(texts, [], places(texts)).prompts]
        job = Job(tails, np.empty((len(tails), 0), np.int64), -1)
        cuts = [slice(start, start + _EMBEDDED_ROWS) for start in range(0, len(job), _EMBEDDED_ROWS)]
        means = [part.arrays["means"] for _, part in self._map(job, cuts, scheduler, "Embedding", embed=True)]
        return np.concatenate(means or [np.empty((0, self._config.hidden_size), np.float32)])

    def _capture(self, texts: Sequence[str], place: Place) -> Job:
        depths = tuple(map(self._depth, self.sites))
        return replace(self._jobs.job(texts, self.answers, place), depths=depths)

    def _map(
        self, job: Job, cuts: list[slice], scheduler: Scheduler, label: str, embed: bool = False
    ) -> Iterator[tuple[slice, Bundle]]:
        from latentcert.models.language.shard_tasks import EMBED, FORWARD, Shard

        address, runner = self._model.address, self._own_runner
        items = [Shard(address, job.take(rows), self.settings.batch_size, runner) for rows in cuts]
        here = replace(scheduler, workers=1, ray=None) if runner else scheduler
        task = EMBED if embed else FORWARD
        if self._model.hooked:
            task = replace(task, key=None)
        return zip(cuts, here.map(task, items, label), strict=True)

    def _finite(self, values: Array, name: str, place: Place, start: int) -> Array:
        offenders = np.flatnonzero(~np.isfinite(values).all(axis=1))
        if len(offenders):
            remedy = "Check the weights" if self._model.dtype == "float32" else 'Set dtype = "float32"'
            row = start + int(offenders[0])
            raise InputError(f"{place(row)}: a value of {name} is not finite in {self._model.dtype}. {remedy}.")
        return values
