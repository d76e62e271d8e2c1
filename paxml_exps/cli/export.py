"""`paxml-exps export`."""

import click

command = click.Group("export")
