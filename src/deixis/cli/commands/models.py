"""`deixis models`."""

import json
from dataclasses import asdict

from rich.table import Column, Table

from deixis.checkpoints.catalogue import CATALOGUE
from deixis.cli import options
from deixis.cli.terminal import stdout_console


def models(as_json: options.Json = False) -> None:
    """List the published and the bundled models and what each can do."""
    if as_json:
        print(json.dumps([asdict(entry) for entry in CATALOGUE.values()]))
        return
    table = Table(Column("name", no_wrap=True), "tasks", "published", box=None)
    for entry in CATALOGUE.values():
        table.add_row(entry.name, " ".join(entry.tasks), entry.published)
    stdout_console.print(table)
