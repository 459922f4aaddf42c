"""Holds each variable's `jitter` to the log, since it excuses a part of the probe's loss."""

import numpy as np

from latentcert.audit.rollout.fit import has_readout
from latentcert.audit.rollout.frames import Frames
from latentcert.audit.rollout.rows import Rows
from latentcert.audit.state.evidence import Evidence
from latentcert.audit.state.readers import Probes
from latentcert.audit.state.starts import Starts
from latentcert.checks.arrays import Floats

_LEAST, _ROUNDING = 0.01, 1e-6


def check_jitter(rows: Rows, probes: Probes, evidence: Evidence) -> Floats:
    """Checks that no variable's stored jitter is more than the open starts show, and returns them all."""
    held, judged = rows.held, evidence.space.judged
    stored = held.taken("variables", "jitter", len(judged)).astype(np.float64).ravel()
    if not stored.any():
        return stored
    held.here.on_trust(
        "Each jitter, but that it is no more than the log shows for a number that the linear reader alone reads."
    )
    shown = _shown(rows, probes, evidence)
    for place in np.flatnonzero(stored):
        each, jitter = judged[place], stored[place]
        about = held.here.about(f'table {held.prefix}variables: "{each.name}" has the jitter {jitter:.6g}')
        about.require(each.kind in ("number", "angle"), f"it is a {each.kind}")
        about.require(_LEAST < jitter < np.inf, f"it is neither 0 nor a number over {_LEAST}")
        if each.kind == "number" and not each.flexible and not has_readout(rows.cell):
            with about.verifying("Jitters that were held to the logged states: {}."):
                about.require(jitter <= shown[each.first] + _ROUNDING, f"the log shows only {shown[each.first]:.6g}")
    return stored


def _open_starts(rows: Rows, evidence: Evidence) -> list[tuple[Starts, Frames]]:
    """Each part's open starts, with its frames. With folds, those are the judged starts outside the last fold."""
    if rows.cell.protocol["folds"]:
        return [(each.starts[evidence.is_open[each.first :][: len(each.starts)]], each.frames) for each in rows.judged]
    return [(each, Frames(each.part.site(rows.fit.site), rows.fit.projection)) for each in rows.opened()]


def _shown(rows: Rows, probes: Probes, evidence: Evidence) -> Floats:
    """For each logged number, minus the mean product of its last change with the next change of its misreading."""
    products = []
    for starts, frames in _open_starts(rows, evidence):
        part, states = starts.part, probes.states(starts.part)
        now, after = starts.path[part.parent[starts.path[:, 0]] >= 0, :2].T
        misread = []
        for ends in (now, after):
            points = frames.windows(part.walks(rows.history - 1, roots_only=False, ends=ends).rows)
            misread.append(states[ends] - probes.read("reader", points, 0.0, None).values)
        products.append((states[part.parent[now]] - states[now]) * (misread[1] - misread[0]))
    every = np.concatenate(products)
    return np.asarray(every.sum(axis=0) / max(len(every), 1))
