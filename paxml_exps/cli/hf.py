"""`paxml-exps hf`."""

import click

command = click.Group("hf")
