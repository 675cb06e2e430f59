"""Commands that search over configs."""

import typer

commands = typer.Typer()
