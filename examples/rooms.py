"""Your own prompts on a loaded language model: is walking to a room a reusable map on GPT-2?"""

import itertools

from transformers import AutoModelForCausalLM, AutoTokenizer

import latentcert

ROOMS = ["kitchen", "garden", "office", "bedroom"]
ANIMALS = ["cat", "dog", "fox", "hen", "cow", "pig", "owl", "rat", "goat", "duck"]
ADJECTIVES = ["old", "young", "small", "big", "quiet"]


def prompts(adjectives):
    for adjective, animal, start in itertools.product(adjectives, ANIMALS, ROOMS):
        who, tree = f"The {adjective} {animal}", f"{adjective} {animal} {start}"
        for walk in [(), *itertools.permutations(ROOMS, 1), *itertools.permutations(ROOMS, 2)]:
            moves = "".join(f" It walks to the {room}." for room in walk)
            yield {
                "id": "/".join([tree, *walk]),
                "parent": "/".join([tree, *walk[:-1]]) if walk else None,
                "action": f"to_{walk[-1]}" if walk else None,
                "text": f"{who} is in the {start}.{moves} Now it is in the",
                "state": (start, *walk)[-1],
                "answer": (start, *walk)[-1],
                "group": animal,
                "unit": tree,
            }


def main(name="openai-community/gpt2", adjectives=ADJECTIVES):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    return latentcert.certify_closure(
        list(prompts(adjectives)), model=model, tokenizer=tokenizer, protocol={"sources": "roots"}, title="Rooms"
    )


if __name__ == "__main__":
    print(main())
