"""The text that an author posts on a registry before opening the test rows."""

import textwrap

from latentcert.runs.plan import Plan
from latentcert.runs.study_text import study_text
from latentcert.schema.base import Json

_STANDINGS = {
    "first_look": "No different study in the author's local record had opened these test observations.",
    "outcome_aware": "This study follows another, or one in the author's record had opened its test observations.",
    "unrecorded": "The author's record of opened holdouts was not consulted.",
}


def preregistration(plan: Plan, frozen: dict[str, Json]) -> str:
    """It holds no path, so it can be posted as it is."""
    first = plan.first_primary
    study = frozen["study"]
    hidden = first.source.settings.paths
    public = study | {"source": {key: value for key, value in study["source"].items() if key not in hidden}}
    public["protocol"] = study["protocol"] | {k: v for k, v in first.array_digests.items() if k in study["protocol"]}
    counts = [
        f"- {part}: {', '.join(f'{count:,} {what}' for what, count in held.items())}"
        for part, held in first.inventory.counts.items()
    ]
    sections = {
        f"Preregistration of a {plan.study.certificate} study": [
            *([f"Title: {study['title']}"] if study["title"] else []),
            f"Digest: {frozen['digest']}",
            f"Method version: {plan.version}",
            f"Frozen: {frozen['time']}, by the author's clock",
            f"Standing: {frozen['standing']}. {_STANDINGS[frozen['standing']]}",
        ],
        "Claims (the last is the headline)": [f"- {rule.name}: {rule.question}" for rule in plan.method.rules],
        "Method": textwrap.wrap(plan.methods, 100),
        f"Data (the first primary cell of {len(plan.cells)})" if len(plan.cells) > 1 else "Data": counts,
        "Settings": [study_text(public).strip()],
        "Checking the result": [
            "The digest covers the settings, gates, splits and the content of every input.",
            f"latentcert audit RUN --digest {frozen['digest']}",
        ],
    }
    return "\n\n".join("\n".join([title, "=" * len(title), *lines]) for title, lines in sections.items()) + "\n"
