"""A live language model: what closure asks of one, and the Hugging Face model that provides it.

Its outputs become rows of evidence, so an audit loads no model. Torch is imported only on first use.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Json
from latentcert.errors import InputError, listed, missing_extra
from latentcert.lm.jobs import ALL, Job, Site, build_trie, shards
from latentcert.lm.prompts import JobMaker, ModelSettings, Place, places
from latentcert.workers.scheduler import Scheduler

if TYPE_CHECKING:
    from latentcert.lm.activations import Anatomy
    from latentcert.lm.model_files import Borrowed, Checkpoint
    from latentcert.lm.runner import Runner

_DEFAULT_DEPTHS = (0.1, 0.43, 0.77, 1.0)
_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_EMBEDDED_ROWS = 8192
_CHEAP_PARAMETERS, _CHEAP_OPERATIONS = 2e8, 2e12
"""Up to this size, and this work on the training prompts, a model is run again with random weights by default."""
_HOOKED = (
    "The loaded model has hooks or a replaced forward method. They run, but the study's digest does not "
    "cover them: after changing one, use a new out folder."
)
_NO_ANSWERS = "An encoder predicts no next token, so the answers are not scored, and nothing is patched."


@dataclass(frozen=True)
class Reading:
    """What a model made of n prompts, each with the same k possible answers."""

    activations: dict[str, Array]
    """Site → (n, width), in float32."""
    logits: Array
    """(n, k): the logit of each answer's first token."""
    answer_mass: Array
    """(n,): the probability that the next token begins one of the answers. May be NaN where not measured."""
    final_tokens: list[str]
    """The last token of each prompt as the model saw it."""
    precision: float
    """The machine epsilon of the dtype that the model computed in."""
    notes: list[str]
    """Notes for the certificate, such as a fall back to the plain forward pass."""


@runtime_checkable
class LiveLanguageModel(Protocol):
    """A language model that closure can read, ask and patch while it runs."""

    @property
    def last_site(self) -> str:
        """The site after the last block, where a patch decides the answer by construction."""

    def answer(self, texts: Sequence[str], scheduler: Scheduler, *, positions: Array | None = None) -> Reading:
        """Run the model on each prompt, for its activations and the logits of the answers."""

    def patch(
        self, texts: Sequence[str], site: str, vectors: Array, scheduler: Scheduler, positions: Array | None = None
    ) -> Array:
        """Answer logits (n, k), with prompt i's activation at `site` replaced by `vectors[i]`."""

    def embed(self, texts: Sequence[str], last: int, scheduler: Scheduler) -> Array:
        """The mean input embedding (n, width) of each text's `last` tokens, with no template."""


@runtime_checkable
class Reinitialising(Protocol):
    """A network that can be built again with random weights."""

    def untrained(self, seed: int, device: str) -> LiveLanguageModel:
        """A model of this architecture with random weights, which reads the same sites and gives no answers."""

    def wants_untrained(self, texts: Sequence[str]) -> bool:
        """Whether a study with these training prompts is to be compared with random weights."""


@runtime_checkable
class Rewording(Protocol):
    """A source of prompts that can tell the same contexts in other words, for diagnostics."""

    def reworded(self, part: str, variant: str, scheduler: Scheduler) -> Bundle:
        """An opened part's roots and single steps, as `held_template`, or as `gap_<tokens>`."""


class PromptModel:
    """A Hugging Face model that captures activations, answers prompts and takes patches."""

    def __init__(self, settings: ModelSettings, answers: Sequence[str], loaded: tuple[Any, Any] | None = None) -> None:
        """Load nothing yet. `loaded` is a (model, tokenizer) to use in place of `settings.model`."""
        self.settings, self._given_answers, self._loaded = settings, list(answers), loaded

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments alone, and nothing that was loaded since."""
        return type(self), (self.settings, self._given_answers, self._loaded)

    @cached_property
    def _model(self) -> "Checkpoint | Borrowed":
        """The model's files, or the model that the user loaded. Refuses if the extra `lm` is missing."""
        try:
            import_module("torch")
            import_module("transformers")
        except ImportError as error:
            raise missing_extra("lm", "Running a language model") from error
        from latentcert.lm.model_files import Address, Borrowed, Checkpoint

        if self._loaded:
            return Borrowed(*self._loaded)
        return Checkpoint(Address(self.settings.model, self.settings.revision, self.settings.dtype))

    @cached_property
    def _own_runner(self) -> "Runner | None":
        """A runner of the model that the user loaded. None for a model that workers load from its files."""
        from latentcert.lm.runner import Runner

        return Runner(self._loaded[0]) if self._loaded else None

    @cached_property
    def _jobs(self) -> JobMaker:
        """The tokeniser of texts and answers into jobs for this model."""
        return JobMaker(self.settings, self._model.tokenizer, self._config, self._is_encoder, self._model.skeleton)

    @cached_property
    def _is_encoder(self) -> bool:
        """Whether the model is an encoder, which predicts no next token."""
        config = self._config
        from latentcert.lm.activations import is_encoder

        return is_encoder(config)

    @cached_property
    def _anatomy(self) -> "Anatomy":
        """The sites that the model has and their widths, found without loading its weights."""
        skeleton = self._model.skeleton
        from latentcert.lm.activations import Anatomy

        return Anatomy.of(skeleton)

    @property
    def answers(self) -> list[str]:
        """The possible answers that are scored. An encoder has none."""
        return [] if self._is_encoder else self._given_answers

    @property
    def _config(self) -> Any:
        """The configuration of the model's text part."""
        return self._model.config.get_text_config()

    @property
    def last_site(self) -> str:
        """The name of the site after the last block."""
        return f"h{self._config.num_hidden_layers}"

    @cached_property
    def sites(self) -> list[str]:
        """The names of the sites to capture, in the order of the forward pass. The default is four depths."""
        blocks, given = self._config.num_hidden_layers, self.settings.sites
        names = [given] if isinstance(given, str) else given or []
        sites = {self._site(name) for name in names if name != ALL}
        if ALL in names:
            sites |= {Site(depth + 1) for depth in range(blocks)}
        return list(map(str, sorted(sites or {Site(max(1, round(share * blocks))) for share in _DEFAULT_DEPTHS})))

    @property
    def widths(self) -> dict[str, int]:
        """The width of each captured site."""
        return {name: self._anatomy.width_of(self._site(name)) for name in self.sites}

    def _site(self, name: str) -> Site:
        """Parse a site's name, and refuse one that the model lacks."""
        if (site := Site.parse(name)) is None or not self._anatomy.has(site):
            raise InputError(f'"{self.settings.model}" has no site "{name}". It has {self._anatomy.listing()}.')
        return site

    def wants_untrained(self, texts: Sequence[str], scale: float = 1.0) -> bool:
        """Whether to compare with random weights: as the settings say, or else if that is cheap.

        `texts` are the training prompts, or a sample of which they are `scale` times as many.
        """
        if self.settings.untrained is not None or self._model.parameters > _CHEAP_PARAMETERS:
            return bool(self.settings.untrained)
        return 2 * self._model.parameters * self.cost(sorted(texts))["trie_tokens"] * scale <= _CHEAP_OPERATIONS

    def untrained(self, seed: int, device: str) -> "PromptModel":
        """A model of this architecture with weights drawn by `seed`, which reads these sites and gives no answers."""
        model = self._model
        from latentcert.lm.model_files import untrained_model
        from latentcert.workers.devices import find_device

        where = self._loaded[0].device if self._loaded else find_device(device)
        loaded = untrained_model(model.config, model.dtype, seed, where), model.tokenizer
        return PromptModel(self.settings, [], loaded)

    @property
    def weights_digest(self) -> str:
        """The digest of the model's weights."""
        return self._model.digests["weights"]

    def identity(self) -> dict[str, Json]:
        """The digests and settings that this model's results depend on, for a study's digest."""
        asked = {"chat_template", "thinking", "prefix", "answer_prefix", "position"}
        resolved = {"dtype": self._model.dtype, "sites": self.sites, "answers": list(self._given_answers)}
        return {**self._model.digests, **resolved, **self.settings.model_dump(include=asked)}

    def provenance(self) -> dict[str, str]:
        """The model's name, revision and dtype, and the versions of the libraries that run it."""
        return {
            "model": self.settings.public_name,
            "revision": self._model.revision or "local",
            "dtype": self._model.dtype,
            **{library: metadata.version(library) for library in ("torch", "transformers", "tokenizers")},
        }

    def notes(self) -> list[str]:
        """Notes for the certificate, if the model has hooks or is an encoder that was given answers."""
        unanswered = self._is_encoder and bool(self._given_answers)
        return [note for note, applies in ((_HOOKED, self._model.hooked), (_NO_ANSWERS, unanswered)) if applies]

    def validate(self, texts: Sequence[str], ids: Sequence[object], positions: Array | None = None) -> None:
        """Refuse what the model cannot read or answer, without loading its weights."""
        self._capture(texts, places(texts, ids), positions)

    def cost(self, texts: Sequence[str]) -> dict[str, int]:
        """Tokens to compute with and without sharing, and the model's size, without loading its weights."""
        prompts = self._jobs.encoder.encode(texts)
        tokens = sum(map(len, prompts))
        return {
            "tokens": tokens,
            "trie_tokens": tokens
            if self._is_encoder
            else sum(len(build_trie(prompts[rows])) for rows in shards(prompts)),
            "parameters": self._model.parameters,
            "bytes": self._model.parameters * (2 if self._model.dtype.endswith("16") else 4),
        }

    def answer(
        self,
        texts: Sequence[str],
        scheduler: Scheduler,
        ids: Sequence[object] | None = None,
        positions: Array | None = None,
    ) -> Reading:
        """Run the model on each prompt, for its activations and the answers' logits. Errors name rows by `ids`."""
        place = places(texts, ids)
        job = self._capture(texts, place, positions)
        activations = {site: np.empty((len(job), width), np.float32) for site, width in self.widths.items()}
        logits, mass = np.empty(job.answers.shape, np.float32), np.empty(len(job), np.float32)
        reasons = set()
        for rows, result in self._map(job, shards(job.prompts), scheduler, f"Reading {len(job):,} prompts"):
            for name, values in (activations | {"logits": logits}).items():
                values[rows] = self._finite(result.arrays[name], name, place, rows.start)
            mass[rows] = result.arrays["mass"]
            reasons.add(result.facts["plain"])
        notes = [f"The plain forward pass was used, because {why}." for why in sorted(reasons - {None})]
        final_tokens = self._jobs.encoder.tokens_at(job.prompts, job.lengths - 1)
        if (job.places != job.lengths - 1).any():
            read = sorted(set(self._jobs.encoder.tokens_at(job.prompts, job.places)))
            notes.append(f"The token that is read is {listed(read)}.")
        return Reading(activations, logits, mass, final_tokens, _EPSILON[self._model.dtype], notes)

    def patch(
        self, texts: Sequence[str], site: str, vectors: Array, scheduler: Scheduler, positions: Array | None = None
    ) -> Array:
        """The answers' logits (n, k), with prompt i's activation at `site` replaced by `vectors[i]`."""
        shape = (len(texts), self._anatomy.width_of(self._site(site)))
        if vectors.shape != shape:
            raise InputError(f"The patch at {site} has shape {vectors.shape}. Give one a prompt: {shape}.")
        place = places(texts)
        job = self._jobs.job(texts, self.answers, place, positions)
        job = replace(job, patch_site=self._site(site), vectors=np.asarray(vectors, np.float32))
        logits = np.empty(job.answers.shape, np.float32)
        cuts = shards(job.prompts, 0 if job.position is None else job.places, patched=True) if job.asks else []
        for rows, result in self._map(job, cuts, scheduler, f"Patching {site}"):
            name = f"logits after a patch at {site}"
            logits[rows] = self._finite(result.arrays["logits"], name, place, rows.start)
        return logits

    def embed(self, texts: Sequence[str], last: int, scheduler: Scheduler) -> Array:
        """The mean input embedding (n, width) of each text's `last` tokens, with no template."""
        if last < 1:
            raise InputError(f"A prompt's last {last} tokens have no mean. Ask for at least one.")
        job = self._jobs.own_words(texts, last)
        cuts = [slice(start, start + _EMBEDDED_ROWS) for start in range(0, len(job), _EMBEDDED_ROWS)]
        means = [part.arrays["means"] for _, part in self._map(job, cuts, scheduler, "Embedding", embed=True)]
        return np.concatenate(means or [np.empty((0, self._config.hidden_size), np.float32)])

    def _capture(self, texts: Sequence[str], place: Place, positions: Array | None) -> Job:
        """The job that captures every site for these texts, and scores the answers."""
        return replace(self._jobs.job(texts, self.answers, place, positions), sites=tuple(map(self._site, self.sites)))

    def _map(
        self, job: Job, cuts: list[slice], scheduler: Scheduler, label: str, embed: bool = False
    ) -> Iterator[tuple[slice, Bundle]]:
        """Run each slice of a job's rows through the scheduler, and yield it with its result."""
        from latentcert.lm.runner import EMBED, FORWARD, Shard

        address, runner = self._model.address, self._own_runner
        items = [Shard(address, job.take(rows), self.settings.batch_size, runner) for rows in cuts]
        here = replace(scheduler, workers=1, ray=None) if runner else scheduler
        task = EMBED if embed else FORWARD
        if self._model.hooked:
            task = replace(task, key=None)
        return zip(cuts, here.map(task, items, label), strict=True)

    def _finite(self, values: Array, name: str, place: Place, start: int) -> Array:
        """Return a block of the model's outputs, or refuse it by naming the first row that is not finite."""
        offenders = np.flatnonzero(~np.isfinite(values).all(axis=1))
        if len(offenders):
            remedy = "Check the weights" if self._model.dtype == "float32" else 'Set dtype = "float32"'
            row = start + int(offenders[0])
            raise InputError(f"{place(row)}: a value of {name} is not finite in {self._model.dtype}. {remedy}.")
        return values


def positions(prompts: pl.DataFrame) -> Array | None:
    """Each prompt's token to read, from the table's column `position`. None without that column."""
    return prompts["position"].to_numpy() if "position" in prompts.columns else None
