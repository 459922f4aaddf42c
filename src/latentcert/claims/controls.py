"""What it means to beat a control, for every certificate."""

from collections.abc import Mapping

from latentcert.claims.checks import NOT_FINITE, check
from latentcert.numerics.inference import sign_flip_p
from latentcert.schema.base import Floats
from latentcert.schema.claim import Check, Origin
from latentcert.schema.study import GateSettings


def beats(
    name: str,
    advantages: Floats,
    gates: GateSettings,
    seed: int,
    *,
    origin: Origin,
    control: str,
    fails: str,
    scope: Mapping[str, str] | None = None,
) -> Check:
    """A one-sided sign-flip test. `advantages` holds, for each unit, the control's loss minus ours.

    A large p-value shows no equality, so `fails` should say only that the lead is not shown.
    """
    units = len(advantages)
    about = "".join(f' of "{scope[key]}"' for key in ("action", "modality") if scope and key in scope)
    too_few = (
        f"The test{about} against {control} has {units} independent units and needs {gates.min_units}. Hold out more."
    )
    return check(
        name,
        sign_flip_p(advantages, seed) if units >= gates.min_units else None,
        "<=",
        gates.alpha,
        origin=origin,
        measure=f"p against {control}",
        form="p",
        fails=fails,
        lacks=NOT_FINITE if units >= gates.min_units else too_few,
        scope=scope,
    )
