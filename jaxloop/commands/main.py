"""The `jaxloop` command."""

from importlib import import_module

from jaxloop.commands.app import new_app, run_app

# By name, because the library never imports the packages above it.
_COMMANDS = {
    "count": "eval.counting",
    "convert": "convert.command",
    "generate": "jaxloop.commands.generate",
    "plan": "jaxloop.commands.plan",
}

_HELP = """Make a Qwen2.5 or Llama model deeper by running layers again, and measure what that does.

Start with `jaxloop count`, a tour of a few minutes. Each command has its own --help.
"""


def main() -> None:
    app = new_app(help=_HELP, no_args_is_help=True)
    for name, module_name in _COMMANDS.items():
        module = import_module(module_name)
        app.command(name, epilog=module.EPILOG)(module.command)
    run_app(app, "jaxloop")
