"""How a language model is loaded and asked."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from latentcert.schema.base import Settings


class ModelSettings(Settings):
    """A Hugging Face causal language model, and how prompts reach it."""

    model: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder written by `save_pretrained`."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    sites: list[str] | None = None
    """`hN` is the raw output of block N, `h0` the embedding. By default, four depths, the last included."""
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
    position: int = -1
    """The token whose residual is captured and patched. A negative one counts from the end."""
    batch_size: int | None = Field(default=None, ge=1)
    """Prompts in one forward pass; by default, chosen for the device. It is no part of a study's identity."""

    @field_validator("sites")
    @classmethod
    def _name_blocks(cls, sites: list[str] | None) -> list[str] | None:
        if sites == []:
            raise ValueError('the list is empty. Name a site, such as "h4", or leave `sites` out')
        for site in sites or []:
            if not re.fullmatch(r"h(0|[1-9][0-9]*)", site):
                raise ValueError(f'"{site}" is not a site. Write "h4" for the output of block 4')
        return sites

    @model_validator(mode="after")
    def _think_only_in_a_template(self) -> Self:
        if self.thinking is not None and not self.chat_template:
            raise ValueError("`thinking` is a switch of the chat template. Set chat_template = true")
        return self
