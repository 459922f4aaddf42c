import sys

import pytest


@pytest.fixture(autouse=True)
def _no_schemas_of_torchrl(monkeypatch):
    """TorchRL gives Hydra schemas for the whole process, under names that sheeprl's settings have too."""
    if module := sys.modules.get("hydra.core.config_store"):
        store = module.ConfigStore.instance()
        monkeypatch.setattr(store, "repo", {k: v for k, v in store.repo.items() if k.startswith(("hydra", "_"))})
