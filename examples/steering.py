"""Steering a language model with a fitted map: does it answer as if it had read a sentence that the prompt lacks?"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import latentcert
from examples import rooms


@torch.no_grad()
def main(name="openai-community/gpt2", block=12, adjectives=rooms.ADJECTIVES):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    certificate = latentcert.certify_closure(
        list(rooms.prompts(adjectives)),
        model=model,
        tokenizer=tokenizer,
        source={"sites": [f"h{block}"]},
        protocol={"sources": "roots"},
    )
    prompt = tokenizer(f"The tall horse is in the {rooms.ROOMS[0]}. Now it is in the", return_tensors="pt")
    answers = [tokenizer.encode(f" {room}")[0] for room in rooms.ROOMS]

    def answer():
        return rooms.ROOMS[model(**prompt).logits[0, -1, answers].argmax()]

    steered = {"nothing": answer()}
    for action, step in certificate.maps().items():

        def steer(module, inputs, hidden, step=step):
            hidden[:, -1] = step(hidden[:, -1])

        # The site "h12" is the output of the twelfth block.
        with model.transformer.h[block - 1].register_forward_hook(steer):
            steered[action] = answer()
    return certificate, steered


if __name__ == "__main__":
    print(*main(), sep="\n")
