"""The auditor: recomputes a run from its folder, with code that was written from the specification alone.

It shares only record types with the code that it checks. `run` has the steps of an audit, and each certificate has a
package whose `method` takes a cell through its stages.
"""

from latentcert.audit.findings import Audit
from latentcert.audit.run import audit_run

__all__ = ["Audit", "audit_run"]
