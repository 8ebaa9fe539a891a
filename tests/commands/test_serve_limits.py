"""What slow, stalled and greedy clients can hold, and how the server ends."""

import json
import socket
import tracemalloc
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPResponse

import pytest

from jaxloop.server import exchange
from tests.commands.servers import post, serving, wait_until
from tests.processes import started

pytestmark = pytest.mark.slow

LONG = {"model": "none", "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "seed": 0}
SCORED = LONG | {"logprobs": 20, "stream": True}


@pytest.fixture(scope="module")
def server(loaded):
    with serving(loaded(), ["none"], rows=32) as running:
        yield running


@pytest.fixture
def send(server):
    """Opens a connection that sends this and reads nothing."""
    with ExitStack() as stack:

        def opened(body, length=None):
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
            head += f"Content-Length: {length or len(content)}\r\n\r\n"
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(("127.0.0.1", server.port))
            connection.setblocking(False)
            connection.send(head.encode() + content)  # as much as it takes at once
            connection.settimeout(120)
            return connection

        yield opened
    wait_until(lambda: server.worker.is_idle)
    assert server.worker.engine.pages_in_use == 0


def test_stalled_and_greedy_clients_hold_little_and_delay_nobody(server, send, monkeypatch):
    monkeypatch.setattr("jaxloop.server.connections.PATIENCE", 600)
    engine, exchanges = server.worker.engine, server.server.routes.exchanges
    tracemalloc.start()
    for _ in range(20):
        send(SCORED | {"n": 4})
    wait_until(
        lambda: len(exchanges) == 20 and all(x.held > exchange.MAX_UNREAD for x in exchanges)
    )
    wait_until(lambda: not engine.has_work)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (engine.pages_in_use, server.worker.is_idle) == (0, False)
    assert 20e6 < held < 20 * 5e6  # as the manual says

    steps, step = [], engine.step

    def watched():
        has_short = any(job.request.token_limit == 3 for job in server.worker._running.values())
        outputs = step()
        jobs = server.worker._running
        steps.append(
            (has_short, any(jobs[output.id].request.token_limit == 3 for output in outputs))
        )
        return outputs

    monkeypatch.setattr(engine, "step", watched)
    send(LONG | {"n": 256})
    wait_until(lambda: len(steps) > 5)
    assert post(server, LONG | {"max_tokens": 3})[0] == 200
    assert [got_token for has_short, got_token in steps if has_short].index(True) < 3


def test_a_paused_stream_goes_on_to_the_same_reply(server, send, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_UNREAD", 100)
    body = SCORED | {"max_tokens": 1200, "temperature": 0}
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", server.port))
        connection.request("POST", "/v1/completions", json.dumps(body | {"n": 2}))
        exchanges = server.server.routes.exchanges
        wait_until(lambda: any(x.held for x in exchanges) and not server.worker.engine.has_work)
        assert not server.worker.is_idle
        *events, _, _ = connection.getresponse().read().decode().split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    _, whole = post(server, body | {"stream": False})
    assert "".join(c["text"] for c in choices if c["index"]) == whole["choices"][0]["text"]


def test_clients_that_stall_are_dropped_and_large_bodies_take_turns(server, send, monkeypatch):
    monkeypatch.setattr("jaxloop.server.connections.PATIENCE", 3)
    send(SCORED | {"n": 4})
    half_sent = [send(b" " * 400_000, length=10**7) for _ in range(8)]
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as silent:
        assert post(server, LONG | {"max_tokens": 1})[0] == 200
        assert all(b" 408 " in connection.recv(100) for connection in half_sent)
        assert silent.recv(1) == b""
    wait_until(lambda: server.worker.is_idle)


def test_past_the_limit_of_unsent_replies_the_largest_is_refused(server, send, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_HELD", 10_000)
    assert post(server, SCORED | {"stream": False, "max_tokens": 1000})[0] == 200  # it is alone
    stalled, exchanges = send(SCORED), server.server.routes.exchanges
    wait_until(lambda: any(x.held > exchange.MAX_UNREAD for x in exchanges))
    monkeypatch.setattr(exchange, "MAX_UNREAD", 100)  # so that the next request is checked early
    assert post(server, SCORED | {"stream": False, "max_tokens": 500})[0] == 200
    with HTTPResponse(stalled) as response:
        response.begin()
        assert "unsent replies" in response.read().decode().split("\n\n")[-3]


FAILING = """
from jaxloop.commands.main import main
from jaxloop.engine.engine import Engine
step = Engine.step
def failing(engine):
    if any(len(waiting.tokens) == 7 for waiting in engine._scheduler._waiting.queue):
        raise MemoryError("the cause")
    return step(engine)
Engine.step = failing
main()
"""


def test_a_failure_is_logged_and_a_signal_ends_each_stream_with_an_error(saved):
    flags = "--model", saved(), "--port=0", "--batch-size=1", "--mesh=data=1"
    with started("-c", FAILING, "serve", *flags) as process:
        port = int(process.stdout.readline().split()[1].split(":")[2].removesuffix("/v1,"))
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            body = LONG | {"model": saved().name}
            connection.request("POST", "/v1/completions", json.dumps(body | {"prompt": "7 bytes"}))
            assert json.load(connection.getresponse())["error"]["type"] == "server_error"
            connection.request(
                "POST", "/v1/completions", json.dumps(body | {"stream": True, "n": 99})
            )
            response = connection.getresponse()
            half_sent = socket.create_connection(("127.0.0.1", port))
            half_sent.send(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n")
            half_sent.send(b"Content-Length: 9\r\n\r\n{")
            process.terminate()
            assert "shutting down" in response.read().decode().split("\n\n")[-3]
        with half_sent:
            _, log = process.communicate(timeout=120)
        assert ("MemoryError: the cause" in log, log.count("Traceback")) == (True, 1)
