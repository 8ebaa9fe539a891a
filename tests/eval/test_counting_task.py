import itertools
import statistics

import pytest

from eval.tasks import Item
from eval.tasks.counting import Counting


def strings(length, **settings):
    return [item.input for item in Counting(lengths=[length], **settings).items(length)]


def test_letters_are_fair_and_independent_and_targets_are_right():
    items = list(Counting(samples=4000).items(30))
    targets = [item.target for item in items]
    assert targets == [sum(letter == "a" for letter in item.input) for item in items]
    assert statistics.fmean(targets) == pytest.approx(15, abs=0.15)
    assert statistics.variance(targets) == pytest.approx(30 / 4, rel=0.08)
    for column in zip(*(item.input for item in items), strict=True):
        assert column.count("a") == pytest.approx(2000, abs=130)


@pytest.mark.parametrize("length", [1, 3, 8])
def test_there_are_no_duplicates_even_when_every_string_is_drawn(length):
    every = ["".join(letters) for letters in itertools.product("ab", repeat=length)]
    assert sorted(strings(length, samples=2**length)) == every


def test_more_samples_extend_the_same_strings_and_another_seed_changes_them():
    assert strings(30, samples=20)[:5] == strings(30, samples=5)
    assert not set(strings(30, seed=1)) & set(strings(30))


def test_a_seeds_strings_never_change():
    """Stored runs depend on it."""
    assert strings(12, samples=2) == ["aaaaabaaaaab", "aaababaabaaa"]


def test_the_prompt_holds_spaced_letters_and_a_users_braces_stay_text():
    item = Item("4-0", 4, "abba", 2)
    assert "\na b b a\n" in Counting().message(item, reasoning=False)
    assert "step by step" in Counting().message(item, reasoning=True)
    task = Counting(separator=",", prompt=r"{string} in \boxed{} {0}")
    assert task.message(item, reasoning=False) == r"a,b,b,a in \boxed{} {0}"
