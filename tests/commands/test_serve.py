"""A real server on loopback, through OpenAI's own client."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import jax
import numpy as np
import openai
import pytest
import torch
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params

import jaxloop
from jaxloop.server.app import Names
from jaxloop.server.bodies import Refusal
from jaxloop.server.connections import MAX_BODY_BYTES
from jaxloop.server.listening import Access
from tests import reference
from tests.checkpoints import TEMPLATE, byte_tokenizer, random_ids, random_prompts
from tests.commands.servers import post, serving, wait_until
from tests.processes import started
from tests.reference import assert_close
from tests.training.learned import trained

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's, of completions

LOOP = "block:2:5x2"
OVERFLOWS = jaxloop.Schedule.parse(None, 8).with_scales([(1e30, 1e30)] * 8)
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello there"}]
GREEDY = {"model": LOOP, "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(loaded):
    with serving(loaded(), ["none", LOOP]) as running:
        yield running


@pytest.fixture
def endless(monkeypatch):
    monkeypatch.setattr("jaxloop.checkpoint.tokenizer.Chat.stop_ids", lambda *_: [])


def test_greedy_replies_equal_generates_streamed_or_not(server, model, endless):
    assert [served.id for served in server.client.models.list()] == ["none", LOOP]
    expected = jaxloop.generate(model, HELLO, schedule=LOOP, max_new_tokens=12)
    whole = server.client.chat.completions.create(messages=HELLO, **GREEDY)
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected,
        "length",
    )
    prompt = len(byte_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True).input_ids)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, 12)

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.chat.completions.create(messages=HELLO, **GREEDY, **streamed)
    assert len(chunks) > 1
    assert [ChatCompletionChunk.model_validate(chunk.to_dict()).id for chunk in chunks] == [
        last.id
    ] * len(chunks)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert (last.choices, last.usage) == ([], whole.usage)


def test_many_clients_at_once_under_both_schedules(server, model):
    prompts = random_prompts(*range(1, 60, 5))

    def ask(at):
        settings = GREEDY | {"model": ["none", LOOP][at % 2], "prompt": prompts[at]}
        if at % 3:
            return server.client.completions.create(**settings).choices[0].text
        return "".join(
            c.choices[0].text for c in server.client.completions.create(**settings, stream=True)
        )

    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(ask, range(len(prompts))))
    for at, schedule in enumerate(["none", LOOP]):
        replies = jaxloop.generate(model, prompts[at::2], schedule=schedule, max_new_tokens=12)
        assert texts[at::2] == byte_tokenizer().batch_decode(replies, skip_special_tokens=True)


def test_a_seed_gives_generates_samples_and_no_seed_gives_new_ones(server, model):
    def texts(**settings):
        found = server.client.completions.create(model="none", prompt=["Hi", "Ho"], n=2, **settings)
        assert (found.usage.prompt_tokens, [c.index for c in found.choices]) == (4, [0, 1, 2, 3])
        return [choice.text for choice in found.choices]

    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 5}
    assert texts(**sampling) == jaxloop.generate(model, ["Hi", "Hi", "Ho", "Ho"], **sampling)
    assert len({*texts(top_p=0.9), *texts(top_p=0.9), *texts(top_p=0.9, seed=-1)}) == 12


def test_a_stop_string_or_a_stop_token_ends_a_reply(server, model):
    (ids,) = jaxloop.generate(model, [[5, 6]], schedule=LOOP, max_new_tokens=12)
    text = byte_tokenizer().decode(ids)
    stop = next(c for c in text[2:] if c.isascii() and c not in text[:2])
    found = server.client.completions.create(prompt=[5, 6], stop=["never", stop], **GREEDY)
    assert (found.choices[0].text, found.choices[0].finish_reason) == (
        text[: text.index(stop)],
        "stop",
    )
    assert found.usage.completion_tokens == 1 + ids.index(byte_tokenizer().encode(stop)[0])

    settings = {"model": "none", "prompt": "Hi", "n": 4, "seed": 0, "top_p": 0.99}
    ended = server.client.completions.create(max_tokens=2000, logprobs=0, **settings)
    assert {choice.finish_reason for choice in ended.choices} == {"stop"}
    assert {c.logprobs.tokens[-1] for c in ended.choices} <= {"<|im_end|>", "<|endoftext|>"}
    assert ended.usage.completion_tokens == sum(len(c.logprobs.tokens) for c in ended.choices)


@pytest.mark.parametrize(("length", "token_limit"), [(600, 6), (9, 1), (9, 0)])
def test_log_probabilities_with_echo_equal_pytorchs(server, saved, length, token_limit):
    prompt, theirs = random_ids(length).tolist(), reference.load(saved(), reference.PATHS[LOOP])
    settings = GREEDY | {"prompt": prompt, "max_tokens": token_limit, "echo": True, "logprobs": 2}
    (choice,) = server.client.completions.create(**settings).choices
    ids = prompt + (reference.greedy(theirs, prompt, token_limit) if token_limit else [])
    every = theirs(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    found = choice.logprobs
    assert (found.token_logprobs[0], found.top_logprobs[0], len(found.tokens)) == (
        None,
        None,
        len(ids),
    )
    assert_close(found.token_logprobs[1:], every[range(len(ids) - 1), ids[1:]])
    assert_close([max(top.values()) for top in found.top_logprobs[1:]], every.amax(-1))
    assert choice.text.startswith(byte_tokenizer().decode(prompt))
    chunks = [
        c.choices[0].logprobs for c in server.client.completions.create(**settings, stream=True)
    ]
    assert [offset for chunk in chunks for offset in chunk.text_offset] == found.text_offset


def test_a_chats_log_probabilities(server, model):
    found = server.client.chat.completions.create(
        messages=HELLO, logprobs=True, top_logprobs=3, **GREEDY
    )
    ChatCompletion.model_validate(found.to_dict(), strict=True)
    entries = found.choices[0].logprobs.content
    prompt = byte_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    replies = jaxloop.generate(model, [prompt], schedule=LOOP, max_new_tokens=12)
    assert_close(
        [sum(e.logprob for e in entries)], jaxloop.score(model, [prompt], replies, schedule=LOOP)
    )
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].logprob == e.logprob for e in entries)


SUPPORTED = """model prompt messages n temperature top_p seed stop stream_options max_tokens echo
max_completion_tokens logprobs top_logprobs""".split()
HARMLESS = """user metadata store service_tier safety_identifier parallel_tool_calls
prompt_cache_key prompt_cache_options prompt_cache_retention""".split()


@pytest.mark.parametrize(
    ("path", "params", "body"),
    [
        ("/v1/completions", completion_create_params, {"prompt": "Hi"}),
        ("/v1/chat/completions", chat_params, {"messages": HELLO}),
    ],
)
def test_every_other_field_of_openais_specification_is_refused(server, path, params, body):
    fields = {*params.CompletionCreateParamsBase.__annotations__, "repetition_penalty"}
    for field in fields - {*SUPPORTED, *HARMLESS}:
        status, answer = post(server, GREEDY | body | {field: 2}, path)
        assert (status, answer["error"]["param"]) == (400, field)
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "user": "someone", "stop": None}
    status, answer = post(server, GREEDY | body | neutral, path)
    assert status == 200
    assert "messages" in body or Completion.model_validate(answer, strict=True)


@pytest.mark.parametrize(
    ("changes", "status", "named"),
    [
        ({"model": "model:x2"}, 404, f"none, {LOOP}"),
        ({"model": "schedule.json"}, 404, "not served"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [1, 272]}, 400, "272"),
        ({"prompt": [-1]}, 400, "-1"),
        ({"prompt": [2**70]}, 400, "token ids"),
        ({"prompt": "x" * 2040}, 400, "context holds 2,048"),
        ({"prompt": ["a"] * 200, "n": 2}, 400, "limit of 256"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"prompt": "\ud800"}, 400, "JSON"),
        ({"prompt": [1.5] * 200_000}, 400, "prompt"),
        ({"prompt": "x" * 1000, "n": 64, "echo": True, "logprobs": 20}, 400, "log-probabilities"),
        ({"stop": [""]}, 400, "stop"),
        ({"max_tokens": -1}, 400, "max_tokens"),
    ],
)
def test_a_bad_request_gets_its_cause(server, changes, status, named):
    found, answer = post(server, GREEDY | {"prompt": "Hi"} | changes)
    assert (found, list(answer["error"])) == (status, ["message", "type", "param", "code"])
    assert named in answer["error"]["message"]


def test_the_limits_of_the_body_and_the_queue(server, monkeypatch):
    assert post(server, b"{")[0] == post(server, [])[0] == 400
    assert post(server, {}, "/v1/embeddings")[1]["error"]["type"] == "invalid_request_error"
    assert post(server, b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    monkeypatch.setattr("jaxloop.server.worker.MAX_JOBS", 2)
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(prompt="Hi", n=3, **GREEDY)
    assert len(server.client.completions.create(prompt="Hi", n=2, **GREEDY).choices) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_row(server, monkeypatch, endless, stream):
    engine, tokens = server.worker.engine, []
    step = engine.step

    def slow_step():
        time.sleep(0.05)
        outputs = step()
        tokens.extend(token for output in outputs for token in output.tokens)
        return outputs

    monkeypatch.setattr(engine, "step", slow_step)
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        body = GREEDY | {"prompt": "Hi", "max_tokens": 2000, "stream": stream}
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_until(lambda: tokens)
    wait_until(lambda: server.worker.is_idle)
    assert engine.pages_in_use == 0
    assert len(tokens) < 2000


def test_other_hosts_and_web_pages_are_refused(server):
    body = GREEDY | {"prompt": "Hi"}
    assert post(server, body, Host="rebound.example:8000")[0] == 403
    assert post(server, body, Origin="http://localhost:3000")[0] == 403
    assert post(server, body, Host=f"localhost:{server.port}")[0] == 200
    local, shared = (Access("k", frozenset({"pod"}), is_loopback) for is_loopback in (True, False))
    hosts = "[::1]:80", "POD:80", "192.0.2.7", "localhost.example", "[", ""
    assert list(map(local.allows_host, hosts)) == [True, True, False, False, False, False]
    assert list(map(shared.allows_host, hosts)) == [True, True, True, False, False, False]


@pytest.mark.slow
def test_a_key_an_overflow_and_an_engine_that_fails(model, caplog):
    with serving(model, ["none", OVERFLOWS], key="secret") as server:
        body = GREEDY | {"model": "none", "prompt": "A private prompt"}
        assert post(server, body)[0] == post(server, body, Authorization="Bearer other")[0] == 401
        expected = server.client.completions.create(**body).choices
        with pytest.raises(openai.UnprocessableEntityError, match="overflowed"):
            server.client.completions.create(**body | {"model": str(OVERFLOWS)})
        with pytest.raises(openai.APIError, match="overflowed"):
            list(server.client.completions.create(**body | {"model": str(OVERFLOWS)}, stream=True))
        server.worker.engine.step = lambda: 1 / 0
        with pytest.raises(openai.InternalServerError):
            server.client.completions.create(**body)
        assert server.client.completions.create(**body).choices == expected
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200
    assert "private prompt" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "mesh"), [("qwen3.5", "data=1"), ("gemma3", "data=2,model=2")])
def test_other_layers_and_meshes(saved, loaded, endless, kind, mesh):
    prompts, theirs = random_prompts(3, 200, 40), reference.load(saved(kind), reference.PATHS[LOOP])
    with serving(loaded(kind, mesh=mesh), [LOOP]) as server:
        for echo in (True, False):  # the second time, from what the first left in the cache
            found = server.client.completions.create(
                prompt=prompts, echo=echo, logprobs=0, **GREEDY
            )
            for prompt, choice in zip(prompts, found.choices, strict=True):
                expected = reference.log_probability(
                    theirs, prompt, reference.greedy(theirs, prompt, 12)
                )
                assert_close([sum(choice.logprobs.token_logprobs[-12:])], [expected])


def test_any_host_but_loopback_needs_a_key(cli, monkeypatch):
    monkeypatch.setattr("socket.create_server", None)  # so that nothing can listen there
    assert "not blank" in cli("serve", "--api-key= ", "--model=nowhere").err
    monkeypatch.setenv("JAXLOOP_API_KEY", "")
    refused = cli("serve", "--host=0.0.0.0", "--model=nowhere")
    assert refused.code == 2
    assert "needs a key" in refused.err


def test_a_port_in_use_is_named_before_any_weights_are_read(cli, server):
    refused = cli("serve", "--port", server.port, "--model=nowhere")
    assert refused.code == 2
    assert f"port {server.port}" in refused.err


@pytest.mark.slow
def test_lm_eval_scores_the_command_as_it_scores_the_back_end(saved, tmp_path):
    import lm_eval

    from eval.harness import LoopedLM

    rows = [
        {"q": f"Is {n} odd?", "choices": ["yes", "no", "maybe so"], "a": n % 3} for n in range(9)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {"task": "odd", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "rows.json")}}
    task |= {"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_target": "a"}
    task |= {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]}

    def scores(model, **arguments):
        found = lm_eval.simple_evaluate(model, tasks=[dict(task)], **arguments)
        return np.array([sample["filtered_resps"] for sample in found["samples"]["odd"]])

    with started(
        "-m", "jaxloop", "serve", "--model", saved(), "--loop", LOOP, "--port=0"
    ) as process:
        url = process.stdout.readline().split()[1].rstrip(",")
        arguments = {"model": LOOP, "base_url": f"{url}/completions", "tokenizer": str(saved())}
        served = scores("local-completions", model_args=arguments, batch_size=4)
    assert_close(served, scores(LoopedLM(str(saved()), loop=LOOP, mesh="data=1")))


@pytest.mark.slow
def test_lm_evals_chat_client_begins_the_reply(server, model, tmp_path, endless):
    import lm_eval

    (tmp_path / "rows.json").write_text(json.dumps([{"q": "Why?", "a": "So"}]))
    task = {"task": "why", "dataset_path": "json", "test_split": "train", "gen_prefix": "Because"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "rows.json")}}
    task |= {"output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "a"}
    task |= {"generation_kwargs": {"until": ["never"], "max_gen_toks": 5}}
    task |= {"metric_list": [{"metric": "exact_match"}]}
    arguments = {"model": LOOP, "base_url": f"http://127.0.0.1:{server.port}/v1/chat/completions"}
    found = lm_eval.simple_evaluate(
        "local-chat-completions", arguments, tasks=[task], apply_chat_template=True
    )
    prompt = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\nBecause"
    (reply,) = jaxloop.generate(model, [prompt], schedule=LOOP, max_new_tokens=5, stop_ids=())
    assert found["samples"]["why"][0]["resps"] == [[reply]]


@pytest.mark.slow
def test_an_echoed_text_is_not_scored_where_only_prompts_loop(model):
    body = {"model": f"{LOOP}@on=prompt", "prompt": "Hi", "max_tokens": 1, "echo": True}
    with serving(model, [body["model"]]) as server:
        status, reply = post(server, body | {"logprobs": 0})
        assert (status, reply["error"]["param"]) == (400, "echo")
        assert post(server, body)[0] == 200


PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
CONTINUOUS = {
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}
GUIDELLM = CONTINUOUS | {"stop": None, "ignore_eos": True}


@pytest.mark.parametrize(
    "body",
    [
        USAGE
        | {
            "prompt": "Hi",
            "repetition_penalty": 1.0,
            "max_tokens": 300,
            "logprobs": None,
            "ignore_eos": True,
        },
        USAGE | {"messages": PARTS, "max_completion_tokens": 300, "ignore_eos": True},
        GUIDELLM | {"prompt": "Hi", "max_tokens": 300},
        GUIDELLM | {"messages": PARTS, "max_completion_tokens": 300},
    ],
    ids=["vllm bench", "vllm bench, chat", "guidellm", "guidellm, chat"],
)
def test_what_benchmarks_send_gets_all_its_tokens(server, body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(body | {"model": LOOP, "seed": 0}))
        *events, done = connection.getresponse().read().decode().removesuffix("\n\n").split("\n\n")
    *so_far, total = [json.loads(event.removeprefix("data: "))["usage"] for event in events]
    assert (done, total["completion_tokens"]) == ("data: [DONE]", 300)
    if "stop" in body:
        counts = [usage["completion_tokens"] for usage in so_far]
        assert (counts, counts[-1]) == (sorted(counts), 300)


def test_a_last_message_from_the_assistant_is_continued(server, model, endless):
    system = [{"role": "system", "content": "Be"}, {"role": "developer", "content": "brief."}]
    turns = [
        {"role": "user", "content": "Hi", "name": "Me"},
        {"role": "assistant", "content": "So"},
    ]
    neutral = {"top_k": -1, "min_p": 0, "enable_thinking": False}
    found = server.client.chat.completions.create(
        messages=system + turns, extra_body=neutral, **GREEDY
    )
    prompt = "<|im_start|>system\nBe\n\nbrief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    ids = byte_tokenizer().encode(f"{prompt}<|im_start|>assistant\nSo")
    (reply,) = jaxloop.generate(model, [ids], schedule=LOOP, max_new_tokens=12, stop_ids=())
    assert found.choices[0].message.content == byte_tokenizer().decode(
        reply, skip_special_tokens=True
    )
    refused = post(
        server, GREEDY | {"messages": turns, "add_generation_prompt": True}, "/v1/chat/completions"
    )
    assert refused[0] == 400
    assert (
        "ignore_eos"
        in post(server, GREEDY | {"prompt": "a", "min_tokens": 3})[1]["error"]["message"]
    )


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_and_bytes_where_a_token_is_part_of_a_character(server, as_ids):
    text = "é😀 日本 x"
    prompt = byte_tokenizer().encode(text) if as_ids else text
    settings = GREEDY | {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0}
    found = server.client.completions.create(**settings).choices[0].logprobs
    starts = [index for index, character in enumerate(text) for _ in character.encode()]
    assert found.text_offset == [*starts, len(text)]
    assert found.tokens[:2] == ["bytes:\\xc3", "bytes:\\xa9"]


def test_a_chats_bytes_spell_its_text_and_need_no_token_limit(server, monkeypatch, endless):
    monkeypatch.setattr("jaxloop.server.app.MAX_SCORES", 21 * 40)
    settings = {"model": LOOP, "messages": HELLO, "logprobs": True, "top_logprobs": 20, "seed": 1}
    (choice,) = server.client.chat.completions.create(**settings).choices
    spelt = b"".join(
        bytes(entry.bytes)
        for entry in choice.logprobs.content
        if entry.token[0] != "<" or len(entry.token) == 1
    )
    assert (spelt.decode(errors="replace"), choice.finish_reason) == (
        choice.message.content,
        "length",
    )
    assert not spelt.isascii()


def test_the_names_of_the_models(tmp_path):
    plain, loop = (jaxloop.Schedule.parse(text, 8) for text in (None, LOOP))
    (tmp_path / "found").mkdir()
    loop.with_scales([(1, 0.5)] * 11).save(tmp_path / "found/schedule.json")
    found = jaxloop.Schedule.parse(tmp_path / "found/schedule.json", 8)
    names = Names([plain, found], "org/model")
    assert names.listed == ["none", "found/schedule.json"]
    assert names.index("found/schedule.json") == names.index(str(found)) == 1
    with pytest.raises(Refusal, match="does not say which schedule"):
        names.index("org/model")
    assert Names([plain], "org/model").index("org/model") == 0


@pytest.mark.slow
def test_a_thought_is_asked_for_and_no_stop_ends_it(model, endless):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
    ids = tokenizer.apply_chat_template(
        HELLO, add_generation_prompt=True, enable_thinking=True
    ).input_ids
    (reply,) = jaxloop.generate(model, [ids], schedule=LOOP, max_new_tokens=12, stop_ids=())
    thought = tokenizer.decode(reply, skip_special_tokens=True)
    with serving(model, [LOOP], rows=1, tokenizer=tokenizer) as server:
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        ask = server.client.chat.completions.create
        message = (
            ask(messages=HELLO, stop=thought[0], extra_body=thinking, **GREEDY).choices[0].message
        )
        assert (message.reasoning_content, message.content) == (thought, "")
        assert "reasoning_content" not in ask(messages=HELLO, **GREEDY).choices[0].message.to_dict()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3.5"])
def test_schedules_share_one_cache_and_never_each_others_pages(loaded, endless, kind):
    model, (prompt,) = loaded(kind), random_prompts(300)
    loops = [
        "none",
        "layer:1:4x2@on=prompt",
        trained("lora,inject", model),
        trained("layers", model),
    ]
    with serving(model, loops, rows=2) as server, ThreadPoolExecutor(8) as pool:

        def ask(loop):
            settings = GREEDY | {"model": str(loop), "prompt": prompt}
            return server.client.completions.create(**settings).choices[0].text

        texts = list(pool.map(ask, loops * 2))
    replies = [
        jaxloop.generate(model, [prompt], schedule=loop, max_new_tokens=12, stop_ids=())[0]
        for loop in loops
    ]
    assert texts == 2 * byte_tokenizer().batch_decode(replies, skip_special_tokens=True)
    assert len(set(texts)) == 4


@pytest.mark.slow
def test_ordinary_requests_compile_nothing(model, caplog):
    jax.clear_caches()
    jax.config.update("jax_log_compiles", True)  # for the worker's thread too
    try:
        with serving(model, ["none", f"{LOOP}@step=0.5"]) as server:
            assert "Finished XLA compilation" in caplog.text
            caplog.clear()
            for index, n, temperature in [(0, 1, 0), (1, 3, 1), (1, 2, 0.5)]:
                settings = {"n": n, "temperature": temperature, "max_tokens": 30}
                name = str(server.worker.schedules[index])
                server.client.completions.create(model=name, prompt="ab" * 40 * n, **settings)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert "Finished XLA compilation" not in caplog.text
