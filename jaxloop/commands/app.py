"""What every command does around its work: its logging, and the exit on a user's mistake."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from jaxloop.errors import InputError


class _Notices(logging.Handler):
    """Looks up standard error for each line, so that a progress bar can redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


_NOTICES = _Notices()


def new_app(**settings: Any) -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        **settings,
    )


def run_app(app: typer.Typer, name: str) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it warns that torch is absent
    for package in ("jaxloop", "convert", "eval"):
        logger = logging.getLogger(package)
        logger.addHandler(_NOTICES)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # Orbax adds a root handler, which would print each line again
    try:
        app(prog_name=name)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def run_alone(command: Callable[..., None], name: str, epilog: str) -> None:
    """Run one command as a program of its own, as `python -m` does."""
    app = new_app()
    app.command(epilog=epilog)(command)
    run_app(app, name)
