"""The `jaxloop` command."""

from importlib import import_module
from typing import Annotated

from typer import Exit, Option

from jaxloop import __version__
from jaxloop.commands.app import add_command, new_app, run_app

# By name, because the library never imports the packages above it.
_COMMANDS = {
    "count": "eval.counting",
    "eval": "eval.commands.evaluate",
    "paper": "eval.commands.paper",
    "report": "eval.commands.report",
    "sweep": "eval.commands.sweep",
    "tune": "eval.commands.tune",
    "trace": "eval.commands.trace",
    "convert": "convert.command",
    "export": "convert.export_command",
    "lm-eval": "eval.commands.harness",
    "generate": "jaxloop.commands.generate",
    "plan": "jaxloop.commands.plan",
}

_HELP = """Make a language model deeper by running layers again, and measure what that does.

Start with `jaxloop count`, a tour of a few minutes. Each command has its own --help.
"""


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxloop {__version__}")
        raise Exit


def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declares the flags that come before a command."""


def main() -> None:
    app = new_app(help=_HELP, no_args_is_help=True)
    app.callback()(_options)
    for name, module_name in _COMMANDS.items():
        module = import_module(module_name)
        add_command(app, name, module.command, module.EPILOG, getattr(module, "PARSING", {}))
    run_app(app, "jaxloop")
