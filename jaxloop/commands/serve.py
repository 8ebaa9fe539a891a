"""`jaxloop serve`."""

import logging
import os
import signal
from dataclasses import asdict
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from jaxloop.commands import flags
from jaxloop.errors import InputError

logger = logging.getLogger(__name__)

EPILOG = f"""{flags.SCHEDULES_HELP}
Example:

    jaxloop serve --loop block:13:17x2 --port 8000
"""


def command(
    *,
    checkpoint: flags.ModelOptions,
    loops: Annotated[
        list[str] | None,
        Option(
            "--loop",
            metavar="SCHEDULE",
            help="A schedule to serve beside the plain model (see below). It may be repeated.",
        ),
    ] = None,
    passes: flags.Passes = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="With 0, any that is free.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            envvar="JAXLOOP_API_KEY",
            help="What clients must send. Other users of the machine can read a command line, so "
            "prefer the variable.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Another name by which clients reach it. It may be repeated."),
    ] = None,
    context: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The most tokens in a prompt and its reply.",
            show_default="the model's, or what the memory holds",
        ),
    ] = None,
    batch_size: flags.BatchSize = None,
    draft: flags.Draft = None,
    device_options: flags.DeviceOptions,
) -> None:
    """Serve the plain model and its loops through OpenAI's API.

    It answers /v1/models, /v1/chat/completions and /v1/completions. A request's model is none, or
    a --loop as the server lists it. All share one copy of the weights, and one KV cache.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("The server needs its extra. In a clone, run: pip install '.[serve]'")
    from jaxloop.checkpoint.hf_config import read_config
    from jaxloop.checkpoint.origin import require_trained_on
    from jaxloop.server.listening import listen

    with listen(host, port, api_key, allow_host or []) as listener:
        source = checkpoint.find()
        schedules = flags.schedules(["none"], loops or [], passes, read_config(source))
        require_trained_on(source, schedules)

        from jaxloop import load_tokenizer
        from jaxloop.checkpoint.loading import load_compact
        from jaxloop.server.app import Names, Server
        from jaxloop.server.worker import Worker

        tokenizer = load_tokenizer(source)
        model = load_compact(source, **asdict(device_options))
        worker = Worker(model, schedules, batch_size, context, draft)
        logger.info("Compiling the programs that ordinary requests need")
        worker.start()
        names = Names(schedules, source.name)
        logger.info("Models: %s", ", ".join(names.listed))
        print(f"Serving {listener.url}, with a context of {worker.context:,} tokens", flush=True)
        signal.signal(signal.SIGINT, lambda *_: os._exit(0))  # uvicorn calls this once it is down
        Server(worker, tokenizer, listener.access, names).run([listener.socket])
