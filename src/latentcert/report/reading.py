"""What a reader should see first in a certificate. Nothing here changes a verdict."""

from latentcert.claims.reasons import deciding, figure_text
from latentcert.schema.certificate import CertificateRecord, Finding
from latentcert.schema.claim import Check, Claim, Verdict


def title(certificate: CertificateRecord) -> str:
    return certificate.title or f"A study of {certificate.certificate}"


def top_findings(certificate: CertificateRecord, count: int | None) -> list[Finding]:
    findings = [finding for entry in certificate.diagnostics.values() for finding in entry.findings]
    return sorted(findings, key=lambda finding: -finding.weight)[:count]


def main_line(certificate: CertificateRecord) -> set[str]:
    """The headline and every claim that it rests on. The others are side branches."""
    found: set[str] = set()
    waiting = [certificate.headline]
    while waiting:
        name = waiting.pop()
        if name in certificate.claims and name not in found:
            found.add(name)
            waiting += [*certificate.claims[name].requires, *certificate.claims[name].parts]
    return found


def ladder_stop(certificate: CertificateRecord) -> str | None:
    """The first claim on the way to the headline that is not supported."""
    line = main_line(certificate)
    for name, claim in certificate.claims.items():
        if name in line and claim.verdict != Verdict.SUPPORTED:
            return name
    return None


def deciding_figure(certificate: CertificateRecord, name: str, brief: bool = False) -> str:
    """The figure that a claim's verdict turns on. A headline has that of the parts that share its verdict."""
    claim = certificate.claims[name]
    unmet = [each for each in claim.requires if certificate.claims[each].verdict != Verdict.SUPPORTED]
    if unmet:
        return deciding_figure(certificate, unmet[0], brief) if claim.parts else ""
    alike = (certificate.claims[part] for part in claim.parts if certificate.claims[part].verdict == claim.verdict)
    check = deciding([*claim.checks, *(check for part in alike for check in part.checks)])
    if check is None or (check.passed and claim.verdict != Verdict.SUPPORTED):
        return ""
    return figure_text(check, brief)


def worst_first(claim: Claim) -> list[Check]:
    """Failed checks, then those that could not be computed, then those that passed."""
    return sorted(claim.checks, key=lambda check: (False, None, True).index(check.passed))
