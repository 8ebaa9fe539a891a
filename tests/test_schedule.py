import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxloop import InputError, Schedule
from tests import reference
from tests.processes import python
from tests.reference import PATHS


@pytest.mark.parametrize(("text", "path"), PATHS.items())
def test_each_form_has_its_path_and_is_its_own_canonical_text(text, path):
    schedule = Schedule.parse(text, num_layers=8)
    assert schedule.path == tuple(path)
    assert str(schedule) == text


@pytest.mark.parametrize(
    ("text", "layers", "canonical"),
    [
        (None, 8, "none"),
        ("layer:25%:50%x2", 30, "layer:7:15x2"),
        ("layer:25%:50%x2", 80, "layer:20:40x2"),
        ("block:29%:57%x2", 100, "block:29:57x2"),  # 0.29 * 100 is 28.99... in floating point
        ("block:87.5%:100%x2", 8, "block:7:8x2"),
        ("layer:2:4:1x3", 8, "layer:2:4x3"),
        ("block:2:5/3x2", 8, "block:2:5x2"),
        ("block:2:5/9x2", 8, "block:2:5x2"),
        (" Block:4:6X2 + layer:01:2x2\n", 8, "layer:1:2x2+block:4:6x2"),
        ("block:2:5x6@anchor=1/2@STEP=2/12", 8, "block:2:5x6@step=1/6@anchor=0.5"),
        ("model:x2@step=1.0@anchor=0@scale=.250", 8, "model:x2@scale=0.25"),
        ("layer:4:5x2@scale=0+block:1:3x2@step=10", 8, "block:1:3x2@step=10+layer:4:5x2@scale=0"),
        ("path:0, 1,2:4,50%:100%,7", 8, "path:0:8,7"),
    ],
)
def test_spellings_of_one_schedule_are_equal(text, layers, canonical):
    schedule = Schedule.parse(text, layers)
    assert str(schedule) == canonical
    assert {schedule} == {Schedule.parse(canonical, layers)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("blok:2:5x2", "cannot read"),
        ("block:2:5", "passes is missing"),
        ("block:2:5:2x2", "cannot read"),
        ("layer:2:5/2x2", "cannot read"),
        ("layer:-1:5x2", "cannot read"),
        ("layer:1.5:5x2", "cannot read"),
        ("block:2:5x2+", "cannot read"),
        ("none+block:2:5x2", "cannot read"),
        ("path:", "cannot read"),
        ("path:0:4+block:4:6x2", "cannot read"),
        ("block:5:2x2", "reversed"),
        ("path:5:2", "reversed"),
        ("block:3:3x2", "empty"),
        ("layer:26%:30%x2", "2:2 of 8 layers, is empty"),
        ("block:1:4x2+layer:3:5x2", "overlap"),
        ("model:x2+layer:3:5x2", "overlap"),
        ("block:6:9x2", "has 8 layers"),
        ("block:0:150%x2", "has 8 layers"),
        ("path:0,8", "has 8 layers"),
        ("block:2:5x0", "x0"),
        ("layer:2:5:0x2", "stride"),
        ("block:2:5/0x2", "block size"),
        ("path:0:8@step=0.5", "cannot follow path:"),
        ("block:2:5x2@speed=1", "cannot read the option '@speed=1'"),
        ("block:2:5x2@step=1/0", "cannot read the option"),
        ("block:2:5x2@scale=nan", "cannot read the option"),
        ("block:2:5x2@anchor=1.5", "from 0 to 1"),
        ("block:2:5x2@step=1@step=1", "twice"),
        ("block:2:5x2@learned=0a1b2c3d", "give the .json file"),
        ("absent.json", "No such file"),
        ("model:x1251", "10,008 steps, over the limit of 10,000"),
        ("model:x99999999999999999999999", "limit of 10,000"),  # would never finish expanding
        (5, "expected text"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_text_and_the_cause(text, cause):
    with pytest.raises(InputError, match=re.escape(repr(text))) as refusal:
        Schedule.parse(text, num_layers=8)
    assert cause in str(refusal.value)


def test_the_limit_itself_is_allowed_and_holds_for_paths():
    assert len(Schedule.parse("model:x1250", 8).path) == 10_000
    with pytest.raises(InputError, match="limit of 10,000") as refusal:
        Schedule.parse("path:" + "0:8," * 1250 + "0", 8)
    assert len(str(refusal.value)) < 300


def test_a_schedule_for_another_depth_is_refused():
    with pytest.raises(InputError, match="for 8 layers, not 30"):
        Schedule.parse(Schedule.parse("model:x2", 8), 30)


@st.composite
def spans_and_path(draw):
    """Walks up the layers, making the text and, unit by unit, its path."""
    texts, path, layer = [], [], 0
    for _ in range(draw(st.integers(1, 4))):
        start = layer + draw(st.integers(0, 3))
        stop = start + draw(st.integers(1, 7))
        every, passes = draw(st.integers(1, 8)), draw(st.integers(1, 4))
        path += range(layer, start)
        if draw(st.booleans()):
            texts.append(f"layer:{start}:{stop}:{every}x{passes}")
            for index in range(start, stop):
                path += [index] * (1 if (index - start) % every else passes)
        else:
            texts.append(f"block:{start}:{stop}/{every}x{passes}")
            for first in range(start, stop, every):
                path += list(range(first, min(first + every, stop))) * passes
        layer = stop
    layers = layer + draw(st.integers(0, 3))
    return "+".join(draw(st.permutations(texts))), layers, [*path, *range(layer, layers)]


@given(spans_and_path())
def test_any_spans_give_their_path_and_survive_their_canonical_text(case):
    text, layers, path = case
    schedule = Schedule.parse(text, layers)
    assert list(schedule.path) == path
    assert Schedule.parse(str(schedule), layers) == schedule


@given(st.lists(st.integers(0, 7), min_size=1))
def test_any_path_survives_its_canonical_text(path):
    schedule = Schedule.parse("path:" + ",".join(map(str, path)), 8)
    assert list(Schedule.parse(str(schedule), 8).path) == path


@given(
    st.sampled_from([*PATHS, "model:x2@step=1/6@scale=0.5", "model:x2@halt=1e-3@on=prompt"]),
    st.integers(0, 24),
    st.integers(0, 2),
    st.data(),
)
def test_a_mangled_schedule_is_refused_or_valid(text, at, cut, data):
    noise = data.draw(st.text("0189:x%/+,.@- ", max_size=3) | st.text(max_size=2))
    try:
        schedule = Schedule.parse(text[:at] + noise + text[at + cut :], 8)
    except InputError:
        return
    assert 0 < len(schedule.path) <= 10_000
    assert set(schedule.path) <= set(range(8))
    assert Schedule.parse(str(schedule), 8) == schedule


STORED = {"format_version": 1, "num_layers": 2, "schedule": "layer:0:1x2", "scales": None}


def test_a_schedule_file_of_version_1(tmp_path):
    path, scales = tmp_path / "Tuned.JSON", [[1, 0.5], [0, -2], [0.1, 1]]
    path.write_text(json.dumps(STORED | {"scales": scales}), encoding="utf-8-sig")
    schedule = Schedule.parse(str(path), 2)
    assert [(step.layer, list(step.scales)) for step in schedule.steps] == list(
        zip([0, 0, 1], scales, strict=True)
    )
    assert re.fullmatch("layer:0:1x2@learned=[0-9a-f]{8}", str(schedule))
    assert str(schedule.with_scales(scales[::-1])) != str(schedule)
    for stored in (schedule, Schedule.parse("model:x2@step=1/3", 2)):
        stored.save(path)
        assert {Schedule.parse(path, 2)} == {stored}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_layers": 3}, "for 3 layers, not 2"),
        ({"format_version": 6}, "format version 6"),
        ({"fitted_on": ["abc"]}, "fitted_on must have a model"),
        ({"schedule": "other.json"}, "cannot read"),
        ({"scales": [[1, 1]]}, "3 pairs"),
        ({"scales": [[1, float("nan")]] * 3}, "finite"),
        ({"scale": [[1, 1]] * 3}, "its key 'scale' is unknown"),
        ({"scales": 5}, "3 pairs"),
    ],
)
def test_a_bad_schedule_file_is_refused(tmp_path, change, cause):
    (tmp_path / "bad.json").write_text(json.dumps(STORED | change))
    with pytest.raises(InputError, match=cause):
        Schedule.parse(tmp_path / "bad.json", 2)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("model:x3@CACHE=first@on=Prompt@halt=1/20", "model:x3@halt=0.05@on=prompt@cache=first"),
        ("model:x3@halt=2.5e-03", "model:x3@halt=0.0025"),
        ("model:x3@halt=0@on=all@cache=each", "model:x3"),
    ],
)
def test_the_loops_options_have_one_spelling_and_survive_a_file(tmp_path, text, canonical):
    Schedule.parse(text, 8).save(tmp_path / "loop.json")
    assert str(Schedule.parse(tmp_path / "loop.json", 8)) == canonical


@pytest.mark.parametrize("option", ["@on=reply", "@on=1", "@cache", "@halt=first", "@halt=-1"])
def test_a_bad_option_is_refused_with_the_good_ones(option):
    with pytest.raises(InputError, match=rf"'{option}'.*@halt=N, .*@on=all\|prompt, @cache=each"):
        Schedule.parse(f"model:x2{option}", 8)


RATE = 0.5
NAMING = """
from functools import partial
import jax, jax.numpy as jnp, numpy as np, optax
from jaxloop import Schedule
class Rule:
    def __init__(self, a): self.a = a
    def __call__(self, x, gx, carry, k): return jnp.tanh(self.a * gx), carry
def scaled(a, x, gx, carry, k): return a * gx, carry
def decayed(a):
    rate = optax.linear_schedule(a, 0, 3)
    return lambda x, gx, carry, k: (rate(k) * gx, carry)
def closure(a): return lambda x, gx, carry, k: scaled(a, x, gx, carry, k)
rules = [lambda x, gx, c, k: (x + gx, c), lambda x, gx, c, k: (x - gx, c)]
for a in (0.5, 0.9, np.arange(2000.0), np.arange(2000.0) % 1999):
    rules += [Rule(a), partial(scaled, a), closure(a), jax.jit(closure(a)), decayed(a)]
names = [str(Schedule.parse("model:x2", 8).with_update(rule)) for rule in rules]
"""


def test_every_rule_has_a_name_of_its_own_that_is_the_same_in_another_process(monkeypatch):
    exec(NAMING, scope := {"__name__": "__main__"})
    assert len(set(scope["names"])) == 22
    assert python("-c", f"{NAMING}print(*names)").split() == scope["names"]

    def by_global(x, gx, carry, k):
        return RATE * gx, carry

    before = str(Schedule.parse("model:x2", 8).with_update(by_global))
    assert re.fullmatch("model:x2@update=by_global-[0-9a-f]{8}", before)
    monkeypatch.setitem(globals(), "RATE", 0.9)
    assert str(Schedule.parse("model:x2", 8).with_update(by_global)) != before

    def by_module(x, gx, carry, k):
        return reference.TOLERANCE * gx, carry

    before = str(Schedule.parse("model:x2", 8).with_update(by_module))
    monkeypatch.setattr(reference, "TOLERANCE", 1)
    assert str(Schedule.parse("model:x2", 8).with_update(by_module)) != before


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model:x2@step=0.5", "takes the place of @step"),
        ("layer:0:1x2+block:2:4x2@anchor=0.5", "takes the place of @step and @anchor"),
        ("path:0,0", "has no span"),
    ],
)
def test_where_a_rule_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Schedule.parse(text, 8).with_update(lambda x, gx, carry, k: (gx, carry))


def test_a_rule_is_never_silently_left_out(tmp_path):
    schedule = Schedule.parse("model:x2", 8).with_update(lambda x, gx, carry, k: (gx, carry))
    with pytest.raises(InputError, match="cannot hold its update rule"):
        schedule.save(tmp_path / "loop.json")
    with pytest.raises(InputError, match="give its function to with_update"):
        Schedule.parse(str(schedule), 8)


def test_a_file_without_a_version_is_told_which_key_it_lacks(tmp_path):
    (tmp_path / "own.json").write_text('{"num_layers": 2, "schedule": "model:x2"}')
    with pytest.raises(InputError, match='lacks the key "format_version", which is 5'):
        Schedule.parse(tmp_path / "own.json", 2)
