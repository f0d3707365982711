"""`tilefill devices`."""

import click

from tilefill import _native, host
from tilefill.backends.cpu import chosen_kernel
from tilefill.cli.options import json_option
from tilefill.cli.output import print_facts, print_json
from tilefill.loading.runtime import DEVICES
from tilefill.progress import size_text


@click.command("devices")
@json_option
def command(as_json: bool) -> None:
    """Describe this machine and what can run on it."""
    cpu, kernels, kernel = host.cpu_name(), _native.supported_kernels(), chosen_kernel()
    threads, memory = host.default_threads(), host.available_memory()
    backends = [device for device in DEVICES if device != "auto"]
    if as_json:
        print_json(
            {
                "cpu": cpu,
                "kernels": kernels,
                "kernel": kernel,
                "threads": threads,
                "available_memory_bytes": memory,
                "backends": backends,
            }
        )
    else:
        print_facts(
            {
                "CPU": cpu,
                "Kernels": ", ".join(f"{name} (chosen)" if name == kernel else name for name in kernels),
                "Default threads": threads,
                "Available memory": size_text(memory),
                "Back ends": ", ".join(backends),
            }
        )
