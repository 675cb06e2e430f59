"""The command that writes a report."""

import typer

commands = typer.Typer()
