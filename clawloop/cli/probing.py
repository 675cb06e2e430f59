"""The command that checks what a config can reach."""

import typer

commands = typer.Typer()
