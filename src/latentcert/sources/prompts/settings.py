"""How a language model is loaded and asked."""

import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from latentcert.models.language.sites import ALL, Site
from latentcert.schema.base import Settings, Since


class ModelSettings(Settings):
    """A Hugging Face causal language model or encoder, and how prompts reach it."""

    model: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder written by `save_pretrained`."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    sites: list[str] | Literal["all"] | None = None
    """Such as `h4` (block 4's output), `h4.attn`, `h4.attn.0` (a head), `h4.mlp`, or `all` blocks. Default: four."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """What the model computes in. Activations are stored in float32 whatever it is."""
    chat_template: bool = False
    """Whether each prompt is put as a user's message in the model's chat template."""
    thinking: bool | None = None
    """The thinking mode. A chat template that has such a switch is refused without it."""
    prefix: str = ""
    """Text put before every prompt, such as worked examples."""
    answer_prefix: str | None = None
    """Text between a prompt and its answer. By default a space, or none after white space or a template."""
    date: Annotated[datetime.date, Field(strict=False), Since(2)] = datetime.date(2025, 1, 1)
    """What a chat template takes for today, so that tomorrow's prompts are the same."""
    position: int | Literal["mean"] = -1
    """The token that is captured and patched, or the `mean` over all. A negative one counts from the end."""
    batch_size: int | None = Field(default=None, ge=1)
    """Prompts in one forward pass; by default, chosen for the device. It is no part of a study's identity."""

    @field_validator("sites")
    @classmethod
    def _name_blocks(cls, sites: list[str] | str | None) -> list[str] | str | None:
        if sites == []:
            raise ValueError('the list is empty. Name a site, such as "h4", or leave `sites` out')
        for site in sites if isinstance(sites, list) else []:
            if site != ALL and Site.parse(site) is None:
                raise ValueError(
                    f'"{site}" is not a site. Write "h4" for the output of block 4, "h4.attn", "h4.attn.0" or '
                    '"h4.mlp" for a part of it, or "all"'
                )
        return sites

    @model_validator(mode="after")
    def _think_only_in_a_template(self) -> Self:
        if self.thinking is not None and not self.chat_template:
            raise ValueError("`thinking` is a switch of the chat template. Set chat_template = true")
        return self
