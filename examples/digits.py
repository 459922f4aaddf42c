"""Are rotations and flips of an image reusable maps on a vision encoder? The images are scikit-learn's digits."""

import itertools

import numpy as np
import torch
from sklearn.datasets import load_digits
from transformers import AutoModel

import latentcert

ACTIONS = {"quarter_turn": np.rot90, "half_turn": lambda x: np.rot90(x, 2), "mirror": np.fliplr, "flip": np.flipud}
CORNERS = np.array([[1, 2], [3, 4]])
POSES = [lambda x, k=k, turn=turn: np.rot90(turn(x), k) for turn in (np.asarray, np.fliplr) for k in range(4)]
NAMES = ["".join(map(str, pose(CORNERS).ravel())) for pose in POSES]


def pose_after(start, word):
    corners = POSES[start](CORNERS)
    for action in word:
        corners = ACTIONS[action](corners)
    return NAMES.index("".join(map(str, corners.ravel())))


@torch.no_grad()
def encode(encoder, images):
    pixels = torch.tensor(np.array(images) / 8 - 1, dtype=torch.float32)[:, None].expand(-1, 3, -1, -1)
    batches = (torch.nn.functional.interpolate(batch, size=56, mode="bilinear") for batch in pixels.split(256))
    return torch.cat([encoder(batch).pooler_output for batch in batches])


def main(model="facebook/dinov2-small", digits=300):
    images = load_digits().images[:digits]
    encoded = encode(AutoModel.from_pretrained(model), [pose(image) for image in images for pose in POSES])
    words = [(), *itertools.permutations(ACTIONS, 1), *itertools.permutations(ACTIONS, 2)]
    rows, latents = [], []
    for digit, start, word in itertools.product(range(digits), range(len(POSES)), words):
        tree, pose = f"{digit}-{start}", pose_after(start, word)
        parent, action = ("/".join([tree, *word[:-1]]), word[-1]) if word else (None, None)
        rows.append(
            {"id": "/".join([tree, *word]), "parent": parent, "action": action, "state": NAMES[pose], "group": digit}
        )
        latents.append(digit * len(POSES) + pose)
    return latentcert.certify_closure(rows, encoded[latents], protocol={"sources": "roots"}, title="Poses of digits")


if __name__ == "__main__":
    print(main())
