"""The default gates of the checks on the state."""

STATE_GATES = {
    "probe": 0.8,
    "probe_gain": 0.5,
    "unseen_labels": 0.2,
    "shown_change": 0.5,
    "captured": 0.5,
    "overlap": 0.1,
    "effect_low": 0.5,
    "effect_high": 2.0,
    "missed_effect": 0.5,
}
