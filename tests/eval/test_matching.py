from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval import read_answer
from eval.grades import majority
from eval.grading.choice import ChoiceRule
from eval.grading.numeric import NumericRule
from eval.grading.rule import ExactRule
from eval.tasks.counting import Counting
from jaxloop import InputError

WORDS = st.text("gmXYZ '`$\\{}[]():!的个", max_size=20)
COUNTS = st.integers(0, 10**6)

read_answer_only = partial(Counting().read, reasoning=False, cut_off=False)
read_chain_of_thought = partial(Counting().read, reasoning=True)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("15", 15),
        (" 15.\n", 15),
        ("**15**", 15),
        ("0", 0),
        ("015", 15),
        ("15.0", 15),
        ("1,000", 1000),
        ("-3", -3),
        ("- 15", 15),
        ("count-15", 15),
        ("So...15", 15),
        ("有15个", 15),
        ("", None),
        ("fifteen", 15),
        ("You have Twenty-one fruits: an apple, and more.", 21),
        ("minus three", -3),
        ("It takes three months.", 3),
        ("She scored five points.", 5),
        ("three fifths", None),
        ("three point five", None),
        ("two or three", None),
        ("two hundred", None),
        ("two fifths", None),
        ("No one can tell.", None),
        ("The two have 15.", 15),
        ("14 15 16", None),
        ("15 15", None),
        ("14,15", None),
        ("14-15", None),
        ("15/30", None),
        ("15.5", 15.5),
        ("-.5", -0.5),
        ("1.2.3", None),
        ("1e3", 1000),
        ("1" * 5000, None),
    ],
)
def test_an_answer_only_reply_holds_exactly_one_number(reply, answer):
    assert read_answer_only(reply) == answer


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("7 + 8 = 15\n15", 15),
        ("7 + 8\r\nAnswer: 15\r\n\r\n", 15),
        ("7 + 8\n\\[\n\\boxed{15}\n\\]", 15),
        ("```\n15\n```", 15),
        ("15\nI hope that helps.", 15),
        ("7 + 8 = 15", 15),
        ("7 + 8 = 15\nSo 14 or 15.", None),
        ("\n\n", None),
    ],
)
def test_a_chain_of_thought_is_read_on_its_last_line_with_a_number(reply, answer):
    assert read_chain_of_thought(reply, cut_off=False) == answer


@pytest.mark.parametrize("reasoning", [False, True])
@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("66 + 96 = 162", 162),
        ("66 + 96 = 162 apples.", 162),
        ("66 + 96 =", None),
        ("98 + 18 = 98 + 18", None),
        ("She has 18 left.\n#### 18\n\nQuestion: A bat costs 5", 18),
        ("#### 18\n\nQ: And a ball?\nA: It costs 5.\n#### 5", 18),
        ("9 * 120 = <<9*120=1080>>1,080\n#### 1,080", 1080),
        ("The balance is -$40.", -40),
        ("The balance is $-40.", -40),
        ("The answer is \N{EN DASH}5", -5),
        ("The answer is negative 5", -5),
        ("\\boxed{- 5}", -5),
        ("The answer is 2.5e3", 2500),
        ("The answer is 3 million.", None),
        ("\\boxed{25 \\text{ m}^2}", 25),
        ("One way is to add the two numbers", None),
        ("Let us see.\n\n**Question:** How many?\n\n16 - 7 = 9", 9),
        ("<think>3</think>\n\nProblem: 3 + 4\n\\boxed{7}", 7),
        ("I do not know.\n\nQuestion: And 5 + 5?\nAnswer: 10", None),
        ("#### 18\nTom has 3. How many?\n#### 3", 18),
        ("The answer is 18. Q: Tom has 3. A: The answer is 3.", 18),
        ("\\boxed{7{,}250}", 7250),
        ("\\boxed{\\frac{1}{2}}", 0.5),
        ("3 + 4 = 7. So the answer is 7.", 7),
        ("The answer is 6. No, the answer is 7.", 7),
        ("**Answer:** 7, from 3 and 4", 7),
        ("The answer is 6 or 7.", None),
        ("The answer is 3 + 4 = 7.", 7),
        ("<think>The answer is 6.</think>\n7", 7),
        ("The answer is 6.</think>7", 7),
        ("<think>The answer is 6.", None),
        (" 12\n\nQuestion: What is 5 + 5?\nAnswer: 10", 12),
    ],
)
def test_markers_results_thinking_and_invented_questions(reply, reasoning, answer):
    assert read_answer(reply, "numeric", reasoning=reasoning) == answer


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("3 + 4 = 7", None),
        ("The answer is 1", None),
        ("\\boxed{12", None),
        ("Answer: 16 - 3 = 13\nThen she", None),
        ("\\boxed{12} and so", 12),
        ("#### 12\nNow, 3 and", 12),
        ("So 12.\n\nQuestion: A bat costs 5", 12),
    ],
)
def test_a_chain_that_was_cut_off_needs_a_finished_marker(reply, answer):
    assert read_answer(reply, "numeric", reasoning=True, cut_off=True) == answer


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("I cannot tell.", None),
        ("A good guess is hard.", None),
        ("I think it is B.", "B"),
        ("The answer is I.", "I"),
        ("A is wrong, so the answer is (C).", "C"),
        ("A or B", None),
        ("It is not A.", None),
        ("A. too small.\nB. fits, so the answer is B.", "B"),
        ("A. one\nB. two\nC. three", None),
        ("D\n\nQuestion: Which?\nAnswer: E", "D"),
    ],
)
def test_letters_that_are_also_words(reply, answer):
    assert read_answer(reply, "choice", choices=list("ABCDEFGHIJ")) == answer


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("A lack of vitamin C harms.\nSo it is scurvy.", "B"),
        ("B. scurvy\nIt is worse than gout.", "B"),
    ],
)
def test_a_chain_may_end_on_a_choices_text(reply, answer):
    choices = {"A": "rickets", "B": "scurvy", "C": "gout"}
    assert read_answer(reply, "choice", choices=choices, reasoning=True) == answer


def test_a_choice_comes_back_as_it_is_spelled_and_may_be_named_by_its_text():
    assert read_answer("b", "choice", choices=["(A)", "(B)"]) == "(B)"
    assert read_answer("It is Rome.", "letter", choices={"A": "Paris", "B": "Rome"}) == "B"
    assert read_answer("<think>a</think>\nRome\nQ: next", "exact", choices=["x"]) == "Rome"
    with pytest.raises(InputError, match="choices must be a list"):
        read_answer("A", "choice")


# Replies of SmolLM2-135M-Instruct to the default prompts: plain, looped, and reasoning.
@pytest.mark.parametrize(
    ("method", "reply", "cut_off", "answer"),
    [
        ("plain", "The letter 'a' appears 3 times in the given string.", False, 3),
        ("plain", "The number of the letters in the string is 1000.", False, 1000),
        ("plain", "The number of the letters in the string is 1 + 2 + ", True, None),
        (
            "plain",
            "The letter a is repeated three times in the given string.",
            False,
            3,
        ),
        ("plain", "The letter a a b b b a b a a b b a b a", True, None),
        (
            "cot",
            "Step 4: Write the number alone on the last line.\n\n"
            "The number of times 'a' appears in the string is 1.",
            False,
            1,
        ),
        (
            "cot",
            "The number of times 'a' appears in the string is 1 + ",
            True,
            None,
        ),
    ],
)
def test_real_replies(method, reply, cut_off, answer):
    assert Counting().read(reply, reasoning=method == "cot", cut_off=cut_off) == answer


def test_an_answer_only_reply_is_read_even_if_it_filled_its_token_limit():
    assert Counting().read("15", reasoning=False, cut_off=True) == 15


@given(WORDS, COUNTS, WORDS)
def test_one_number_among_any_words_is_read(before, count, after):
    assert read_answer_only(f"{before}{count}{after}") == count


@given(st.lists(COUNTS, min_size=2), WORDS)
def test_several_numbers_are_never_read(counts, between):
    reply = f"{between} ".join(map(str, counts))
    assert read_answer_only(reply) is None
    assert read_chain_of_thought(reply, cut_off=False) is None


@given(st.text("ab 19+=.\n"), WORDS, COUNTS, st.text(" \n*`", max_size=5))
def test_no_unmarked_line_above_the_last_matters_unless_the_token_limit_ran_out(
    work, words, count, end
):
    reply = f"{work}\n{words}{count}{end}"
    assert read_chain_of_thought(reply, cut_off=False) == count
    assert read_chain_of_thought(f"First {reply}", cut_off=True) is None


@given(st.text() | st.text("0129.,-²٣ \n"))
def test_any_text_gives_a_number_or_none(reply):
    assert isinstance(read_answer_only(reply), int | float | None)
    assert isinstance(read_chain_of_thought(reply, cut_off=False), int | float | None)


@pytest.mark.parametrize(
    ("answers", "reply", "read"),
    [
        (["007"], " 007 \nNext question", "007"),
        (["007"], "\n\n7", "7"),
        (["a", "b\nc"], "b\nc\nd", "b\nc"),
        (["a"], " \n", None),
    ],
)
def test_exact_matching_reads_as_many_lines_as_an_answer_can_have(answers, reply, read):
    assert ExactRule(answers).read(reply) == read


def test_only_numeric_matching_takes_007_for_7_and_only_choice_ignores_case():
    rules = NumericRule, ExactRule, ChoiceRule
    assert [rule.key("007") == rule.key("7") for rule in rules] == [True, False, False]
    assert [rule.key(" Paris") == rule.key("paris") for rule in rules[1:]] == [False, True]


@pytest.mark.parametrize("answer", ["1,5", "1/0", "NA", "nan", "inf", "1_0", "5 kg", "1" * 16])
def test_an_answer_that_is_no_plain_number_is_refused_for_numeric_matching(answer):
    with pytest.raises(InputError, match="not a plain number"):
        NumericRule.key(answer)


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        ("It is NEW YORK, yes, New York.", "New York"),
        ("york", "York"),
        ("I like C++.", "C++"),
        ("York or New York", None),
        ("Yorkshire", None),
    ],
)
def test_choice_matching_needs_exactly_one_of_the_answers(reply, read):
    assert ChoiceRule(["York", "New York", "C++"]).read(reply) == read


def test_the_article_is_not_the_choice_a():
    replies = ["I need a hint.", "B is a good answer", "(b)", "It is A."]
    assert list(map(ChoiceRule("ABC").read, replies)) == [None, "B", "B", "A"]


@pytest.mark.parametrize(
    ("predictions", "winner"),
    [([3, 5, None, None, 5], 1), ([None, 4, 3, 3, 4], 1), ([None, None], 0)],
)
def test_a_vote_takes_the_commonest_valid_answer_and_the_first_of_a_tie(predictions, winner):
    chains = [{"prediction": prediction} for prediction in predictions]
    assert majority(chains, NumericRule) is chains[winner]
