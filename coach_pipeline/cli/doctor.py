"""`coach doctor`."""

from dataclasses import asdict

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_json

_COLOURS = {"ok": "green", "note": "yellow", "error": "red"}


@click.command(cls=Command)
@click.option("--gpu", is_flag=True, help="Train, export and run a small model of each recipe.")
@json_option
def doctor(gpu: bool, as_json: bool) -> None:
    """Say what works on this machine, and how to fix the rest."""
    from coach_pipeline.doctor.checks import examine
    from coach_pipeline.home.layout import Home

    findings = list(examine(Home()))
    if gpu:
        from coach_pipeline.cli.progress import display
        from coach_pipeline.doctor.rehearsal import check_gpu
        from coach_pipeline.home.settings import merge_settings

        with display() as show:
            findings += check_gpu(merge_settings([Home().layer()]), show)
    ok = all(finding.status != "error" for finding in findings)
    if as_json:
        print_json({"ok": ok, "checks": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            status = click.style(f"{finding.status:<5}", fg=_COLOURS[finding.status])
            click.echo(f"{status}  {finding.name:<15} {' '.join(finding.message.split())}")
    if not ok:
        raise SystemExit(1)
