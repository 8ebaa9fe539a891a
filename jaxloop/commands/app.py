"""What every command does around its work: its logging, and the exit on a user's mistake."""

import io
import logging
import os
import shlex
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from copy import copy
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args

import typer

from jaxloop.devices import gpu_share
from jaxloop.errors import InputError
from jaxloop.utils.files import cache_folder

_REMEDIES = {  # a sign in the text of one of JAX's errors -> what it means here
    "RESOURCE_EXHAUSTED": "A device is out of memory. Try a smaller --batch-size. "
    + gpu_share.REMEDY,
    "Unable to initialize backend": "JAX cannot use the platform. Install jaxloop[cuda] or [tpu].",
    "Gloo": "Another process has stopped, or has fallen far behind.",
}


class _Notices(logging.Handler):
    """Prints log records to standard error.

    It looks up `sys.stderr` for each line, so that a progress bar can redirect it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.noted: set[str] = set()  # a command gives each warning once

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.exc_info:
            print(self.format(record), file=sys.stderr, flush=True)  # with its traceback
        elif record.levelno < logging.WARNING:
            print(text, file=sys.stderr, flush=True)
        elif text not in self.noted:
            self.noted.add(text)
            print(f"Note: {text}", file=sys.stderr, flush=True)


_NOTICES = _Notices()

typed: ContextVar[str | None] = ContextVar("the command line that is running", default=None)


def new_app(**settings: Any) -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode="markdown",
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        **settings,
    )


def add_command(
    app: typer.Typer, name: str, command: Callable[..., object], epilog: str, **settings: Any
) -> None:
    """Add a command to the app.

    A parameter whose type is a dataclass becomes a flag for each field, under its `heading`.
    """
    groups: dict[str, Any] = {}
    flat: list[Parameter] = []
    for parameter in signature(command).parameters.values():
        group = parameter.annotation
        if is_dataclass(group):
            groups[parameter.name] = group
            flat += _flags_of(group)
        else:
            flat.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @wraps(command)
    def with_groups(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(*(flags.pop(field.name) for field in fields(group)))
        with gpu_share.most_of_each_gpu():
            command(**flags)

    with_groups.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    app.command(name, epilog=epilog, **settings)(with_groups)


def _flags_of(group: Any) -> Iterator[Parameter]:
    for field in signature(group).parameters.values():
        kind, option = get_args(field.annotation)
        option = copy(option)
        option.rich_help_panel = group.heading
        yield field.replace(kind=Parameter.KEYWORD_ONLY, annotation=Annotated[kind, option])


def run_app(app: typer.Typer, name: str) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it warns that torch is absent
    _keep_compiled_programs()
    _NOTICES.noted.clear()
    for package in ("jaxloop", "convert", "eval"):
        logger = logging.getLogger(package)
        logger.addHandler(_NOTICES)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # Orbax adds a root handler, which would print each line again
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may hold any character
    handler = signal.signal(signal.SIGINT, _stop_at_once)
    token = typed.set(f"{name} {shlex.join(sys.argv[1:])}".strip())
    try:
        app(prog_name=name)
    except Exception as error:
        sys.exit(report(error))
    finally:
        typed.reset(token)
        signal.signal(signal.SIGINT, handler)


def report(error: Exception) -> int:
    """Print an error, with a traceback only if it may be jaxloop's fault. Returns the exit code."""
    text = str(error)
    remedy = next((_REMEDIES[sign] for sign in _REMEDIES if sign in text), None)
    if isinstance(error, InputError | OSError):
        print(f"Error: {text}", file=sys.stderr)
    elif remedy:
        print(f"Error: {remedy} JAX says: {text.splitlines()[0]}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    return 2 if isinstance(error, InputError | PermissionError) else 1


def default_cache() -> str:
    return str(cache_folder() / "compiled")


def _keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has. JAX reads these when it is imported."""
    # An entry torn by a kill, or a full disk, costs a compilation and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = default_cache()
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def _stop_at_once(*_: object) -> None:
    """Exit on Ctrl-C with no clean-up. Every folder survives a kill, and Orbax would be noisy."""
    show_cursor = "\x1b[?25h" if os.isatty(2) else ""  # a progress bar hides it
    os.write(2, f"{show_cursor}\nInterrupted. Run the same command to finish.\n".encode())
    os._exit(130)


def run_alone(command: Callable[..., object], name: str, epilog: str) -> None:
    """Run one command as a program of its own, as `python -m` does."""
    app = new_app()
    add_command(app, name, command, epilog)
    run_app(app, name)
