"""A group whose commands are imported only when they are used."""

from collections.abc import Sequence
from importlib import import_module

import click

from tilefill.cli.interrupts import nothing_to_clean_up
from tilefill.errors import InvalidOption


def on_demand(package: str, names: Sequence[str], noun: str) -> type[click.Group]:
    """Each name is a module of the package that exports `command`."""

    class OnDemand(click.Group):
        def list_commands(self, ctx: click.Context) -> list[str]:
            return list(names)

        def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
            if cmd_name not in names:
                raise InvalidOption(f"{cmd_name!r:.40} is not a {noun}; choose {', '.join(names)}")
            with nothing_to_clean_up():
                command: click.Command = import_module(f"{package}.{cmd_name}").command
            return command

    return OnDemand
