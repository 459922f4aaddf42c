"""Ready wrappers that give other libraries' world models the form that `certify_rollout` and `certify_planning` take.

Each has `model`, `encoder`, `reward_model`, `history` and `stride`. They need torch, and import no other library.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
