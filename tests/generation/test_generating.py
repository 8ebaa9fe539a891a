import jax
import numpy as np
import pytest

import jaxloop
from jaxloop import InputError, generate
from jaxloop.engine.stopwatch import Stopwatch
from tests import reference
from tests.checkpoints import STOP_IDS, VOCAB, edit_json, random_prompts
from tests.reference import PATHS

LOOP = "block:2:5x2"
PROMPTS = random_prompts(3, 40, 1)


@pytest.fixture(scope="module")
def theirs(saved):
    return reference.load(saved(), PATHS[LOOP])


@pytest.mark.parametrize("batch_size", [None, 1, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_padding_batch_size_and_order_change_nothing(model, theirs, batch_size, order):
    prompts = PROMPTS[::order]
    replies = generate(model, prompts, schedule=LOOP, max_new_tokens=8, batch_size=batch_size)
    assert replies == [reference.greedy(theirs, prompt, 8, STOP_IDS) for prompt in prompts]


@pytest.mark.parametrize("token_limit", [1, 16, 129, 130, 310])
def test_a_reply_is_the_same_however_often_its_cache_grows(model, theirs, token_limit):
    (prompt,) = random_prompts(16)
    (reply,) = generate(model, [prompt], schedule=LOOP, max_new_tokens=token_limit, stop_ids=())
    assert len(reply) == token_limit
    assert reference.logits(theirs, [prompt + reply])[0, 15:-1].argmax(-1).tolist() == reply


def test_each_row_stops_by_itself_at_any_of_the_checkpoints_stop_ids(model, theirs, folder):
    free = generate(model, PROMPTS, schedule=LOOP, max_new_tokens=8, stop_ids=())
    stops = [free[0][0], free[1][-1]]
    expected = [reference.greedy(theirs, prompt, 8, stops) for prompt in PROMPTS]
    assert len(set(map(len, expected))) > 1
    edit_json(folder / "generation_config.json", eos_token_id=stops)
    stopping = jaxloop.load(folder, mesh="data=1")
    assert generate(stopping, PROMPTS, schedule=LOOP, max_new_tokens=8) == expected
    assert generate(stopping, PROMPTS, schedule=LOOP, max_new_tokens=8, stop_ids=()) == free


def test_a_new_length_token_limit_or_short_loop_compiles_nothing(model, caplog):
    def compilations(length, **settings):
        caplog.clear()
        with jax.log_compiles():
            generate(model, random_prompts(length), **settings)
        return [record for record in caplog.records if "XLA compilation" in record.getMessage()]

    assert compilations(70, schedule="block:2:5x2", max_new_tokens=5, stop_ids=[1, 2, 3, 4, 5])
    assert not compilations(120, max_new_tokens=100, stop_ids=[6, 7, 8, 9, 10])
    assert not compilations(90, schedule="layer:0:1x2@scale=0.5", stop_ids=[1, 2, 3, 4, 5])


def test_the_stopwatch_accumulates(model):
    stopwatch = Stopwatch(compile_seconds=100, run_seconds=200)
    generate(model, PROMPTS, schedule=LOOP, max_new_tokens=8, stopwatch=stopwatch)
    assert stopwatch.compile_seconds > 100
    assert stopwatch.run_seconds > 200


def test_nothing_to_do(model):
    assert generate(model, []) == []
    assert generate(model, PROMPTS, max_new_tokens=0) == [[], [], []]


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([["hello"]], {}, r"list of token ids, not \['hello'\]"),
        ([1, 2], {}, "list of token ids, not 1"),
        ([[1], []], {}, r"prompts\[1\] is empty"),
        ([[VOCAB]], {}, "outside the model's vocabulary"),
        ([[1] * 2040], {"max_new_tokens": 9}, "limit of 2048"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens"),
        ([[1]], {"batch_size": 0}, "batch_size"),
        ([[1]], {"stop_ids": ["x"]}, "stop id"),
        ([[1]], {"stop_ids": 2}, "stop_ids must be a list"),
        ([[1]], {"schedule": "block:0:9x2"}, "block:0:9x2"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"temperature": np.nan}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"top_k": 0}, "top_k"),
    ],
)
def test_bad_requests_are_refused(model, prompts, settings, message):
    with pytest.raises(InputError, match=message):
        generate(model, prompts, **settings)


def test_until_ends_a_reply_soon_after_and_leaves_the_others_alone(model):
    free = generate(model, PROMPTS, max_new_tokens=60, stop_ids=())
    ended = generate(
        model, PROMPTS, max_new_tokens=60, stop_ids=(), until=lambda ids: ids[:3] == free[1][:3]
    )
    assert ended == [free[0], free[1][:5], free[2]]
