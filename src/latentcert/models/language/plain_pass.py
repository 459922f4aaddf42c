"""The model's ordinary forward pass. Only prompts of one length share a batch, so nothing is padded."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from latentcert.models.language.anatomy import Anatomy
from latentcert.models.language.job import Job, Outputs
from latentcert.models.language.residual import Marked, Mean, tapped_pass, to_numpy


def run_plain(model: Any, anatomy: Anatomy, job: Job, tokens_a_pass: int) -> Outputs:
    outputs = Outputs.blank(job, anatomy.width_of)
    lengths, places = job.lengths, job.places
    with ExitStack() as hooks:
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][:, -1:]))
        for length in np.unique(lengths):
            alike = np.flatnonzero(lengths == length)
            size = max(1, tokens_a_pass // length)
            for rows in np.split(alike, range(size, len(alike), size)):
                ids = torch.tensor(np.stack([job.prompts[row] for row in rows]), device=model.device).long()
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
                tokens = Mean() if job.position is None else Marked((np.arange(len(rows)), places[rows]))
                activations, logits = tapped_pass(model, anatomy, inputs, job, rows, tokens)
                for site, values in activations.items():
                    outputs.activations[site][rows] = values
                if logits is not None:
                    final = logits[:, -1].float()
                    answers = torch.tensor(job.answers[rows], device=final.device)
                    outputs.logits[rows] = to_numpy(final.gather(1, answers))
                    outputs.mass[rows] = to_numpy(final.softmax(1).gather(1, answers).sum(1))
    return outputs
