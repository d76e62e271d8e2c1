"""`paxml-exps launch`."""

import click

command = click.Group("launch")
