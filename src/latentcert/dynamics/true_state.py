"""The limit of the diagnostic `true_state`, which puts the state in the representation's place."""

from latentcert.dynamics.state import State
from latentcert.method.contract import NotApplicable

MOST_COLUMNS = 512


def narrow_state(state: State | None) -> State:
    if state is None or sum(state.widths) > MOST_COLUMNS:
        raise NotApplicable(f"It needs a state of at most {MOST_COLUMNS} numbers and labels.")
    return state
