"""What every certificate of trajectories says in the same words."""

ACTIONS_AS_CAUSES = (
    "It takes the logged actions as causes. Whatever drove both an action and its outcome, and is in neither "
    "the state nor the representation, passes as the action's effect. Random actions rule that out."
)


def site_note(site: str, fixed: bool) -> str:
    return f"The claims are about the site {site}, {'fixed by the study' if fixed else 'chosen on dev'}."
