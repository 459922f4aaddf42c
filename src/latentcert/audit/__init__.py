"""Checks a run folder with code that was written from the manual, and shares only `schema` with the rest."""

from latentcert.audit.findings import Audit
from latentcert.audit.run import audit_run

__all__ = ["Audit", "audit_run"]
