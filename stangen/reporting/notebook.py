"""A fit's verdict and estimates as an HTML fragment, for notebooks."""

from stangen.analysis.checks.fit_diagnostics import FitDiagnostics
from stangen.errors import StangenError
from stangen.fits.storage import Fit
from stangen.reporting.findings import collect_findings
from stangen.reporting.formatting import Finding
from stangen.reporting.html import render_template
from stangen.reporting.tables import build_estimates_table


def render_fit_html(fit: Fit) -> str:
    diagnostics = FitDiagnostics(fit)
    try:
        headline, findings = collect_findings(diagnostics)
    except StangenError as error:  # the estimates are still worth showing
        headline, findings = (
            Finding("note", "The fit could not be checked."),
            [Finding("note", str(error))],
        )
    content = {
        "headline": headline,
        "findings": findings,
        "estimates": build_estimates_table(diagnostics),
    }
    return render_template("notebook.html", content)
