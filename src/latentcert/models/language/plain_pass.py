"""The model's ordinary forward pass. Only prompts of one length share a batch, so nothing is padded."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from latentcert.models.language.job import Job, Outputs
from latentcert.models.language.residual import tapped_pass, to_numpy


def run_plain(model: Any, blocks: nn.ModuleList, job: Job, tokens_a_pass: int) -> Outputs:
    outputs = Outputs.blank(job, model.config.get_text_config().hidden_size)
    lengths = job.lengths
    with ExitStack() as hooks:
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][:, -1:]))
        for length in np.unique(lengths):
            alike = np.flatnonzero(lengths == length)
            size = max(1, tokens_a_pass // length)
            for rows in np.split(alike, range(size, len(alike), size)):
                ids = torch.tensor(np.stack([job.prompts[row] for row in rows]), device=model.device).long()
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
                index = (torch.arange(len(rows)), job.position)
                activations, logits = tapped_pass(model, blocks, inputs, job, rows, index)
                for depth, values in activations.items():
                    outputs.activations[depth][rows] = values
                if logits is not None:
                    final = logits[:, -1].float()
                    answers = torch.tensor(job.answers[rows], device=final.device)
                    outputs.logits[rows] = to_numpy(final.gather(1, answers))
                    outputs.mass[rows] = to_numpy(final.softmax(1).gather(1, answers).sum(1))
    return outputs
