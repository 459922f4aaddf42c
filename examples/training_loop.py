"""Log how far a model's rollouts hold while it trains. A score writes nothing, and leaves the test episodes unseen."""

import torch

import latentcert
from examples import puck
from examples.tdmpc import Tdmpc


def main(epochs=20, updates_an_epoch=100, every=2, episodes=200):
    torch.manual_seed(0)
    model, log = Tdmpc(felt=1.0), []
    states, forces = puck.play(episodes)
    for update in puck.training(model, epochs * updates_an_epoch, frames=6):
        if update % (every * updates_an_epoch):
            continue
        with torch.no_grad():
            data = {"representations": model.encode(states), "actions": forces, "states": states, "predictor": model}
        rollout, closure = latentcert.score_rollout(**data), latentcert.score_closure(**data)
        log.append({"epoch": update // updates_an_epoch, "rollout": str(rollout.verdict)})
        log[-1] |= {name: rollout.metrics.get(name) for name in ("reach", "captured", "effect")}
        log[-1] |= {"one_step.relative": closure.metrics.get("one_step.relative")}
        print(log[-1])  # Or hand it to your own logger.
    return log


if __name__ == "__main__":
    main()
