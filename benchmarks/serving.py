"""`python -m benchmarks.serving`: the server's speed beside `generate`, and its memory."""

import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from threading import Thread
from typing import Annotated, Any

import psutil
from typer import Option

import jaxloop
from jaxloop.commands import flags
from jaxloop.commands.app import run_alone
from jaxloop.server.app import Names, Server
from jaxloop.server.listening import listen
from jaxloop.server.worker import Worker

_CLIENTS = 32
_SOAK_PARTS = 4


def command(
    checkpoint: flags.ModelOptions,
    turns: Annotated[int, Option(metavar="N", help="The timed requests of each client.")] = 2,
    requests: Annotated[int, Option(metavar="N", help="Those that may disconnect.")] = 2000,
) -> None:
    """Serve 32 streaming clients on loopback, which run in this process and share its cores."""
    source = checkpoint.find()
    model, tokenizer = jaxloop.load(source), jaxloop.load_tokenizer(source)
    worker = Worker(model, [jaxloop.Schedule.parse(None, model.config)], _CLIENTS, None)
    worker.start()
    with _served(worker, tokenizer) as port:
        for seed, label in enumerate(("Cold", "Warm") if turns else ()):
            _compare(model, tokenizer, port, random.Random(seed), _CLIENTS * turns, label)
        for part in range(_SOAK_PARTS if requests else 0):
            seeds = range(part * requests // _SOAK_PARTS, (part + 1) * requests // _SOAK_PARTS)
            with ThreadPoolExecutor(_CLIENTS) as pool:
                list(pool.map(partial(_maybe_disconnect, port), seeds))
            while not worker.is_idle:
                time.sleep(0.1)
            memory, pages = psutil.Process().memory_info().rss, worker.engine.pages_in_use
            print(f"After {seeds.stop:,} requests: {pages} pages in use, {memory / 1e6:,.0f} MB")


@contextmanager
def _served(worker: Worker, tokenizer: Any) -> Iterator[int]:
    with listen("127.0.0.1", 0, None, []) as listener:
        server = Server(worker, tokenizer, listener.access, Names(worker.schedules))
        thread = Thread(target=server.run, args=([listener.socket],))
        thread.start()
        try:
            yield listener.socket.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def _compare(
    model: jaxloop.Model, tokenizer: Any, port: int, dice: random.Random, count: int, label: str
) -> None:
    """Both sides write the same replies, 32 at a time."""
    prompts = [_prompt(dice, 32) for _ in range(count)]
    token_limits = [dice.randint(32, 96) for _ in prompts]
    started = time.perf_counter()
    replies = jaxloop.generate(model, prompts, max_new_tokens=token_limits, batch_size=_CLIENTS)
    alone, started = time.perf_counter() - started, time.perf_counter()
    with ThreadPoolExecutor(_CLIENTS) as pool:
        texts = list(pool.map(partial(_streamed, port), prompts, token_limits))
    served, tokens = time.perf_counter() - started, sum(map(len, replies))
    expected = tokenizer.batch_decode(replies, skip_special_tokens=True)
    equal = sum(a == b for a, b in zip(texts, expected, strict=True))
    print(
        f"{label}: generate gives {tokens / alone:.0f} tokens a second, and the server "
        f"{tokens / served:.0f}, or {alone / served:.0%}. {equal} of {count} replies are equal."
    )


def _prompt(dice: random.Random, length: int) -> list[int]:
    return [dice.randrange(20, 250) for _ in range(length)]


def _post(connection: HTTPConnection, prompt: list[int], token_limit: int, *, stream: bool) -> None:
    body = {"model": "none", "prompt": prompt, "max_tokens": token_limit, "temperature": 0}
    connection.request("POST", "/v1/completions", json.dumps(body | {"stream": stream}))


def _streamed(port: int, prompt: list[int], token_limit: int) -> str:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        _post(connection, prompt, token_limit, stream=True)
        lines = [line for line in connection.getresponse() if line.startswith(b"data: {")]
    return "".join(json.loads(line.removeprefix(b"data: "))["choices"][0]["text"] for line in lines)


def _maybe_disconnect(port: int, seed: int) -> None:
    """A third finish, a third leave after their first chunk, and a third at a random moment."""
    dice = random.Random(seed)
    prompt, fate = _prompt(dice, dice.randint(1, 20)), dice.choice(("finish", "chunk", "moment"))
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        token_limit = dice.randint(1, 4) if fate == "finish" else 500
        _post(connection, prompt, token_limit, stream=fate == "chunk" or dice.random() < 0.5)
        if fate == "moment":
            time.sleep(dice.random())
            return
        with connection.getresponse() as response:
            response.read() if fate == "finish" else response.readline()


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.serving", "")
