"""`tilefill sim`: a module for each hardware model, imported on demand."""

from importlib import import_module

import click

from tilefill.errors import InvalidOption

MODELS = ("phone", "sampler", "pim")


class _Models(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODELS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in MODELS:
            raise InvalidOption(f"{cmd_name!r:.40} is not a hardware model; choose {', '.join(MODELS)}")
        model: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return model


@click.group("sim", cls=_Models, no_args_is_help=False)
def command() -> None:
    """Simulate a phone, d-PLENA's sampler or LP-Spec's memory."""
