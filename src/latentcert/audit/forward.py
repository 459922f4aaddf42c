"""A plain forward pass of one prompt, with hooks. Only recapture imports it, so the rest needs no torch."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from latentcert.audit.loading import is_encoder, load_model
from latentcert.audit.taps import Tap, blocks_of, find_tap
from latentcert.audit.tokens import Tokens
from latentcert.checks.arrays import Floats, Json


class PlainModel:
    def __init__(self, name: str, revision: str | None, settings: dict[str, Json], device: str) -> None:
        self.settings, self.dtype = settings, getattr(torch, settings["dtype"])
        self.model, tokenizer = load_model(name, revision, self.dtype, settings["chat_template"], device)
        self.encoder = is_encoder(self.model.config)
        self.tokens = Tokens(tokenizer, settings, self.encoder)
        self.blocks = blocks_of(self.model, self.encoder)

    @property
    def tolerance(self) -> float:
        """The relative difference that another device, kernel or order of sums may make."""
        return max(5e-4, 16 * torch.finfo(self.dtype).eps)

    def run(
        self, row: dict[str, Json], sites: list[str], donor: Floats | None = None
    ) -> tuple[dict[str, Floats], Floats]:
        """A row's sites, and the next token's logits (none for an encoder). A donor is written over the sites."""
        seen: dict[str, Floats] = {}
        position = self.settings["position"] if row.get("position") is None else row["position"]

        def visit(site: str, tap: Tap, hidden: torch.Tensor) -> None:
            tokens = tap.view(hidden)
            wide = tokens.cpu().double()
            seen[site] = np.array((wide.mean(dim=0) if position == "mean" else wide[position]).numpy())
            if donor is not None and position == "mean":
                tokens.copy_(wide + torch.tensor(donor - seen[site]))
            elif donor is not None:
                tokens[position] = torch.tensor(donor).to(tokens)

        def before(site: str, tap: Tap, _: object, args: Any, kwargs: Any) -> None:
            visit(site, tap, args[0] if args else kwargs["hidden_states"])

        def after(site: str, tap: Tap, _: object, __: object, output: Any) -> None:
            visit(site, tap, output if torch.is_tensor(output) else output[0])

        with ExitStack() as hooks, torch.no_grad():
            for site in sites:
                tap = find_tap(self.blocks, self.model.config, site)
                hooks.enter_context(
                    tap.module.register_forward_pre_hook(partial(before, site, tap), with_kwargs=True)
                    if tap.at_input
                    else tap.module.register_forward_hook(partial(after, site, tap))
                )
            tokens = torch.tensor([self.tokens.of(row["text"])], device=self.model.device)
            if self.encoder:
                self.model(input_ids=tokens)
                return seen, np.zeros(0)
            logits = self.model(input_ids=tokens, use_cache=False).logits[0, -1]
        return seen, logits.cpu().double().numpy()
