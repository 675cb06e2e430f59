"""Commands that learn from live traffic."""

import typer

commands = typer.Typer()
