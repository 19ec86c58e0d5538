"""`--plugin`: importing the modules in which users register their own layers and solvers."""

import importlib
import sys
from pathlib import Path

import click


def _load(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
    for plugin in (name for value in values for name in value.split(",") if name):
        is_file = plugin.endswith(".py")
        name = Path(plugin).stem if is_file else plugin
        if not all(map(str.isidentifier, name.split("."))):
            raise click.UsageError(f"--plugin {plugin!r} is not a module's name or a .py file.")
        # Last, so that a file in the folder cannot stand in for a library.
        sys.path.append(str((Path(plugin).parent if is_file else Path()).absolute()))
        try:
            found = importlib.import_module(name).__file__ or ""
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the plugin's own import, which its traceback shows best
            raise click.UsageError(
                f"--plugin {plugin}: there is no such module here or on PYTHONPATH."
            ) from None
        if is_file and Path(found).resolve() != Path(plugin).resolve():
            raise click.UsageError(f"--plugin {plugin}: another module is named {name}. Rename it.")


option = click.option(
    "--plugin",
    metavar="MODULE",
    multiple=True,
    callback=_load,
    expose_value=False,
    help="Import this module or .py file first, for its own layers. May be repeated.",
)
