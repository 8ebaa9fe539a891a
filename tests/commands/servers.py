"""A real server on loopback, for tests."""

import json
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from threading import Thread
from types import SimpleNamespace

import openai
import pytest

import jaxloop
from jaxloop.server.app import Names, Server
from jaxloop.server.listening import listen
from jaxloop.server.worker import Worker
from tests.checkpoints import byte_tokenizer


@contextmanager
def serving(model, loops, key=None, rows=4, tokenizer=None):
    worker = Worker(
        model, [jaxloop.Schedule.parse(loop, model.config) for loop in loops], rows, None
    )
    worker.start()
    with listen("127.0.0.1", 0, key, []) as listener:
        server = Server(
            worker, tokenizer or byte_tokenizer(), listener.access, Names(worker.schedules)
        )
        thread = Thread(target=server.run, args=([listener.socket],))
        thread.start()
        client = openai.OpenAI(base_url=listener.url, api_key=key or "unused", max_retries=0)
        try:
            yield SimpleNamespace(
                client=client, worker=worker, server=server, port=listener.socket.getsockname()[1]
            )
        finally:
            server.should_exit = True
            thread.join()


def post(server, body, path="/v1/completions", **headers):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request(
            "POST", path, body if isinstance(body, bytes) else json.dumps(body), headers
        )
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("It never happened.")
