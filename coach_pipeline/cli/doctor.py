"""`coach doctor`."""

from dataclasses import asdict

import click

from coach_pipeline.cli.common import Command, json_option, print_json

_COLOURS = {"ok": "green", "note": "yellow", "error": "red"}


@click.command(cls=Command)
@json_option
def doctor(as_json: bool) -> None:
    """Say what works on this machine, and how to fix the rest."""
    from coach_pipeline.deployment.doctor.checks import examine
    from coach_pipeline.home.layout import Home

    findings = list(examine(Home()))
    ok = all(finding.status != "error" for finding in findings)
    if as_json:
        print_json({"ok": ok, "checks": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            status = click.style(f"{finding.status:<5}", fg=_COLOURS[finding.status])
            click.echo(f"{status}  {finding.name:<15} {' '.join(finding.message.split())}")
    if not ok:
        raise SystemExit(1)
