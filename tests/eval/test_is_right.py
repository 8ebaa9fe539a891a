"""The grade of a reply under each rule."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval import is_right, read_answer
from eval.grades import majority
from eval.grading import equivalence
from eval.grading.mathematics import MathRule
from jaxloop import InputError

BOTH_WAYS = pytest.mark.parametrize("reasoning", [False, True])


@BOTH_WAYS
@pytest.mark.parametrize("form", ["{}", "The answer is {}.", "\\boxed{{{}}}"])
@pytest.mark.parametrize(
    "expression",
    r"""2^{10} 2^10 2½ 5² 5i 3x+1 (2,\infty) 3\sqrt{13} 52_8 x+5 x>5 sqrt(2) 2\frac12 3万
    \log2""".split(),
)
def test_a_number_is_never_read_out_of_an_expression(expression, form, reasoning):
    assert read_answer(form.format(expression), "numeric", reasoning=reasoning) is None


@pytest.mark.parametrize(
    ("reply", "target"),
    [
        (r"\boxed{\frac14}", "0.25"),
        ("1/2", r"\dfrac12"),
        ("25", "025"),
        ("0.00001", "1e-05"),
        ("-5", "\N{MINUS SIGN}5"),
        ("答案是-5。", -5),
        ("结果为-5", -5),
        ("1200", "$1,200.00"),
        ("0.3", 0.1 + 0.2),
        (r"90^\circ", 90),
        ("5kg", 5),
        ("It is 5!", 5),
        ("18", "9 * 2 = 18\n#### 18"),
    ],
)
def test_numbers_are_compared_by_value(reply, target):
    assert is_right(reply, target, "numeric")
    assert not is_right("12", target, "numeric")


@BOTH_WAYS
@pytest.mark.parametrize(
    ("reply", "target", "right"),
    [
        (r"We get $\boxed{\frac{\sqrt{3}}{3}}$.", r"\frac{1}{\sqrt3}", True),
        ("0.5", r"\dfrac12", True),
        ("12", r"\dfrac12", False),
        (r"\boxed{2^{10}}", "1024", True),
        (r"\boxed{2^{10}}", "2", False),
        ("2½", "2.5", True),
        ("5²", "5", False),
        ("5i", "5", False),
        ("90°", r"90^\circ", True),
        ("pi/2", r"\frac{\pi}{2}", True),
        ("1e-07", "2e-07", False),
        ("She has 18 dollars.", "018", True),
        (r"So the value of $x$ is $\frac{3}{4}$.", "3/4", True),
        (r"$\boxed{1}$ and $\boxed{-2}$", "-2, 1", True),
        (r"The answer is $(2, \infty)$.", r"(2,\infty)", True),
        (r"The answer is $[2, \infty)$.", r"(2,\infty)", False),
        ("Evelyn", r"\text{Evelyn}", True),
        ("1234567890123456789", "1234567890123456788", False),
    ],
)
def test_mathematics(reply, target, right, reasoning):
    assert is_right(reply, target, "math", reasoning=reasoning) is right


@pytest.mark.parametrize(
    ("answer", "target", "right"),
    [
        (r"6.6 \times 10^{-34}", "1.6e-19", False),
        (r"6.6 \times 10^{-34}", r"1.6 \times 10^{-19}", False),
        (r"6.6 \times 10^{-34}", "0", False),
        (r"66 \cdot 10^{-35}", "6.6e-34", True),
        (r"8.7 \times 10^{8}", "8.7e8", True),
        (r"8.7 \times 10^8 \text{ m}", "8.7e+08", True),
        (r"3 \times 10^{8}", "3e8", True),
        ("8.8e8", "8.7e8", False),
        ("6.02214e23", "6.02214076e23", True),
        ("0.333333", r"\frac13", True),
        ("0.333", r"\frac13", False),
        ("3.33333e-21", r"\frac{1}{3 \cdot 10^{20}}", True),
        ("0.0000001", r"\frac{1}{5000000}", False),
        ("1.414214", r"\sqrt2", True),
        ("0.3", "0.30000000000000004", True),
        ("123456.78", "123456.79", False),
        ("1000000.0", "1000001", False),
        ("1e6", "1000001", False),
        (r"\frac{1}{2^{99}}", "2^{-98}", False),
        (r"\frac{333333}{1000000}", r"\frac13", False),
        ("1 + 10^{-60}", "1 + 10^{-61}", False),
        (r"\pi + 10^{-60}", r"\pi", False),
        (r"10^{-900}\pi", r"10^{-901}\pi", False),
        (r"\sqrt{3 + 2\sqrt2}", r"1 + \sqrt2", True),
        (r"\sin^2(1) + \cos^2(1) - 1", "0", True),
        (r"(1, 6.6 \times 10^{-34})", "(1, 1.6e-19)", False),
        (r"(1, 2, 8.7 \times 10^{8})", "(1, 2, 8.7e8)", True),
        (r"h = 6.6 \times 10^{-34}", "1.6e-19", False),
        (r"h = 6.6 \times 10^{-34}", "6.6e-34", True),
        ("10^{-30} x", "10^{-31} x", False),
        (
            r"\begin{pmatrix} 1e-9 \\ 1 \end{pmatrix}",
            r"\begin{pmatrix} 0 \\ 1 \end{pmatrix}",
            False,
        ),
        (r"12.5\%", r"\frac18", True),
        (r"10\%", "10", True),
        (r"\frac{1}{0}", "1", False),
    ],
)
def test_mathematics_is_exact_but_for_decimals_of_any_size(answer, target, right):
    assert MathRule.is_equal(answer, target) is right
    assert is_right(rf"\boxed{{{answer}}}", target, "math") is right


@BOTH_WAYS
@pytest.mark.parametrize(
    ("reply", "target", "right"),
    [
        ('"abc"', "'abc'", True),
        ("'ABC'", "'abc'", False),
        ("'a  b'", "'a b'", False),
        ("abc", "'abc'", False),
        ("1.0", "1", False),
        ("[True]", "[1]", False),
        ("{1.0: 2}", "{1: 2}", False),
        ("(1, 2)", "[1, 2]", False),
        ("{}", "set()", False),
        ("{'b':{2,1},'a':-0.0}", "{'a': 0.0, 'b': {1, 2}}", True),
        ("It adds 2.\nThe answer is 1.", "1", True),
        ("The answer is `[1, 2]`, since 3 is dropped.", "[1, 2]", True),
        ("The answer is 1 or 2.", "1", False),
        ("'the answer is 5'", "'the answer is 5'", True),
        ("```python\n[1,\n 2]\n```", "[1, 2]", True),
        ("x is 3\nAnswer:\n```python\n{'a':\n 1}\n```", "{'a': 1}", True),
        ("[ANSWER]\nassert f('a == 1') == 'x: 2'\n[/ANSWER]", "'x: 2'", True),
        ("The length is 2.\nSo f returns **None**.", "None", True),
        (r"\boxed{\text{'a'}}", "'a'", True),
        ("1 + 1", "2", False),
        ("list((1,))", "[1]", False),
    ],
)
def test_literals(reply, target, right, reasoning):
    assert is_right(reply, target, "literal", reasoning=reasoning) is right


def test_a_literal_is_never_run_and_a_target_must_be_one(tmp_path):
    for reply in (f"open('{tmp_path}/made', 'w')", "[" * 9999, "-" * 9999 + "1", "{[]}", "..."):
        assert read_answer(reply, "literal") is None
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match=r"not a Python literal.*--match exact"):
        is_right("abc", "abc", "literal")


@pytest.mark.parametrize("match", ["text", "choice"])
@pytest.mark.parametrize("parts", [("no", "yes"), ("100", "200"), ("May 5", "2020"), ("京", "海")])
def test_spaces_after_a_comma_do_not_count(parts, match):
    for ours, theirs in product([",", ", ", ",  "], repeat=2):
        target, other = theirs.join(parts), theirs.join(parts[::-1])
        assert is_right(ours.join(parts), target, match, choices=[target, other])
        assert not is_right(ours.join(parts), other, match, choices=[target, other])


def test_mathematics_is_bounded_is_never_run_and_works_in_any_thread(tmp_path, monkeypatch):
    code = f"\\boxed{{open('{tmp_path}/made', 'w')}}"
    with ThreadPoolExecutor() as pool:
        assert not pool.submit(is_right, code, "1", "math").result()
        with monkeypatch.context() as patch:
            patch.setattr(equivalence, "_SECONDS", 0.2)
            assert not pool.submit(is_right, "9^{9^{9^{9}}}", "3", "math").result()
        assert pool.submit(is_right, "3/9", r"\frac13", "math").result()
    assert not list(tmp_path.iterdir())


def test_a_vote_joins_equivalent_expressions():
    chains = [{"prediction": answer} for answer in ("3", r"\frac12", "3", "0.5", "1/2")]
    assert majority(chains, MathRule) is chains[1]


@pytest.mark.parametrize(
    ("reply", "target", "right"),
    [
        ("No, it does not.", "false", True),
        ("No, it does not.", True, False),
        ("True.", "yes", True),
        ("Yes, there is no difference.", "true", True),
        ("It is not true.", "true", False),
        ("答案是C。", "C", True),
        ("答案是\uff23。", "C", True),
        ("정답은 C입니다", "(C)", True),
    ],
)
def test_choices(reply, target, right):
    assert is_right(reply, target, "choice") is right


@pytest.mark.parametrize(
    ("reply", "target", "right"),
    [
        ("the  **Beatles**!", "Beatles", True),
        ("The answer is U.S.A.", "usa", True),
        ("Bob Russell", ["Bobby Scott", "Bob Russell"], True),
        ("Bob", ["Bobby Scott", "Bob Russell"], False),
        ("It was Paris, I think", "Paris", False),
        ("Let me think.\nIt is on the Seine.\nParis", "Paris", True),
        ("Lyon\nParis", "Paris", False),
        ("c++.", "C++", True),
        ("C", "C++", False),
        ("C#", "C++", False),
        ("] )", "] )", True),
        (") ]", "] )", False),
        ("35", "3.5", False),
        ("5", "-5", False),
        ("an", "A", False),
        ("one\ntwo\nAnd more.", "one\ntwo", True),
        ("The answer is blowing in the wind.", "The answer is blowing in the wind", True),
        ("blowing in the wind", "The answer is blowing in the wind", False),
    ],
)
def test_text(reply, target, right):
    assert is_right(reply, target, "text") is right


@pytest.mark.parametrize("match", ["numeric", "math", "text", "literal"])
@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("If the flock is 20 chickens, then she", False),
        ("She has 20.\nThen she", False),
        ("The answer is 20", False),
        ("20 +", False),
        ("20", True),
        ("**20**\nThat is because 4 * 5", True),
        ("The answer is 20.\nTo check, 4", True),
        (r"\boxed{20} and", True),
    ],
)
def test_a_reply_that_was_cut_off(reply, right, match):
    assert is_right(reply, "20", match, cut_off=True) is right


def test_a_running_count_that_was_cut_off_has_no_answer():
    assert read_answer("1\n2\n3\n", "numeric", reasoning=True, cut_off=True) is None


@pytest.mark.parametrize("match", ["numeric", "math"])
@pytest.mark.parametrize(
    "reply",
    [
        "She has 16 eggs.\nShe sells 16 - 7 = 9.\nShe makes 9 * 2 = 18 dollars.",
        "She has 16 eggs.\nTherefore she makes 18 dollars.",
        "She has 16 eggs.\nA: 18",
        "How many are left? 16 - 7 = 9\nWhat does she make? 9 * 2 = 18",
        "She sells 9 eggs at 2 each. So she makes 18 dollars.",
        "18\nShe has 16 eggs, and sells 9.",
        "She makes 18 dollars.\n\nExplanation:\nShe has 16.\nShe sells 9.",
        "9 * 2 = 18\nWhat is 5 + 5?\n5 + 5 = 10",
    ],
)
def test_a_direct_reply_may_work_its_answer_out_or_explain_it_afterwards(reply, match):
    assert is_right(reply, 18, match)


def test_a_function_sees_the_reply_as_it_is():
    def same(reply, target):
        return reply == target[1]

    assert is_right("<think>cut", ["a", "<think>cut"], same, cut_off=True)
    assert not is_right("a", ["a", "b"], same)


@given(st.text() | st.text("\\boxed{}frac12^$ \n=/,-e²½"), st.booleans(), st.booleans())
def test_any_reply_is_read_without_an_error(reply, reasoning, cut_off):
    for match in ("numeric", "math", "text", "choice", "literal"):
        answer = read_answer(
            reply, match, choices=["yes", "B"], reasoning=reasoning, cut_off=cut_off
        )
        assert isinstance(answer, str | int | float | None)


@pytest.mark.parametrize(
    ("match", "reply", "target", "right"),
    [
        ("numeric", "She makes $18.\n\nShe sells 16 - 3 - 4 = 9 eggs.", 18, True),
        ("numeric", "18 dollars\nThat is 9 eggs.\nEach costs $2.", 18, True),
        ("numeric", "The answer is 12.\nTo verify the answer: 12 * 2 = 24.", 12, True),
        ("numeric", "The answer is 12.\nThe answer is correct, as 12 + 1 = 13.", 12, True),
        ("numeric", "Therefore, after 3 days, Tom has **17** apples.", 17, True),
        ("numeric", "The answer is minus 5.", -5, True),
        ("numeric", "答案是\uff0d3\uff0e5。", -3.5, True),
        ("numeric", r"\boxed{\frac{-2}{4}}", -0.5, True),
        ("numeric", r"\boxed{9.8 \text{ m/s}^2}", 9.8, True),
        *(("numeric", f"The answer is 2{x}", 2, False) for x in (r" \div 4", "(3+4)", "m + 3")),
        *(("numeric", rf"\boxed{{{x}}}", 2, False) for x in ("2xy", r"2\theta", "2 x", "f(2)")),
        *((rule, x, 2, False) for rule in ("numeric", "math") for x in ("2 Million", "2 squared")),
        *(("math", x, 2, False) for x in ("negative 2", "the square root of 2", "2θ", "arctan(2)")),
        ("math", "x = 1 or x = 2", "2", False),
        ("math", "x = 1 or x = 2", "1,2", True),
        ("math", "cot x", r"\cot x", True),
        ("math", "137 1/2", r"137 \frac{1}{2}", True),
        ("math", "The answer is (B).", r"\text{(B)}", True),
        ("choice", "The answer is no based on the passage.", "no", True),
        ("choice", "That isn't true.", "true", False),
        ("choice", "It is based on a true story.", "true", False),
        ("choice", "Let's see.\n- A: far\n- C: near\nThe best option is B.", "B", True),
        ("choice", "Option A is incorrect.", "A", False),
        ("choice", "The answer is A & B", "A", False),
        ("text", "123", "1,2,3", False),
        ("text", "[1, 2, 3]", "[1,2,3]", True),
        ("text", "[1, 200]", "[1200]", False),
        ("text", "1000", "1,000", True),
        ("text", "a b c", "b c a", False),
        ("text", "### Answer\nParis", "Paris", True),
        ("text", "<answer>Paris</answer>", "Paris", True),
        ("text", "The answer is: Paris. It is a city.", "Paris", True),
        ("text", "Result: Paris", "Paris", True),
    ],
)
def test_replies_as_models_write_them(match, reply, target, right):
    assert is_right(reply, target, match) is right


def test_a_chain_may_end_on_a_word_under_math():
    assert is_right("4.5 / 1.25 = 3.6\nEvelyn", r"\text{Evelyn}", "math", reasoning=True)
