"""`cot export`."""

import click

COMMANDS: list[click.Command] = []
