"""Log to TensorBoard how far a model's rollouts hold while it trains. Needs the package tensorboard.

A score writes no run, and leaves the test episodes unseen. See the curves with `tensorboard --logdir runs`.
"""

import gymnasium
import torch
from torch.utils.tensorboard import SummaryWriter

import latentcert
from examples.pendulum import WorldModel, training


def main(folder="runs/training-loop", updates=3000, every=500, episodes=150):
    torch.manual_seed(0)
    env, model, scores = gymnasium.make("Pendulum-v1"), WorldModel(), {}
    # The same episodes each time, and none that the model is trained on.
    table, seen = latentcert.collect_forest(env, lambda observations: observations, episodes=episodes, seed=2)
    with SummaryWriter(folder) as writer:
        for update, loss in training(model, env, updates):
            writer.add_scalar("loss", loss, update)
            if update % every == 0:
                score = scores[update] = latentcert.score_rollout(table, model.encode(seen).detach(), predictor=model)
                for name in score.metrics.keys() & {"reach", "captured", "effect"}:
                    writer.add_scalar(f"rollout/{name}", score.metrics[name], update)
                writer.add_text("rollout/verdict", f"{score.verdict}. {score.claims['rollout'].reason}", update)
    return scores


if __name__ == "__main__":
    for update, score in main().items():
        print(update, score)
