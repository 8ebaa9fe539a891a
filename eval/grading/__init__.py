"""Reads the answer that a reply gives, and says whether it is right."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from eval.grading.choice import ChoiceRule, usual_choices
from eval.grading.literal import LiteralRule
from eval.grading.mathematics import MathRule
from eval.grading.numeric import NumericRule
from eval.grading.rule import Answer, ExactRule, Rule, Target, accepted
from eval.grading.text import TextRule
from jaxloop.errors import require_list
from jaxloop.utils.options import require_choice

Match = str | Callable[[str, Any], object]  # a rule's name, or a function of a reply and a target

BY_PROBABILITY = ("letter", "likelihood")  # the matches that score each choice, with no reply
BY_HARNESS = "lm-eval"  # the match of a task whose own metric says what is right
BY_FUNCTION = "function"  # how a run's settings name a user's own match

RULES: dict[str, type[Rule]] = {
    "numeric": NumericRule,
    "math": MathRule,
    "text": TextRule,
    "exact": ExactRule,
    "literal": LiteralRule,
    **dict.fromkeys(("choice", *BY_PROBABILITY), ChoiceRule),
}


def read_answer(
    reply: str,
    match: str,
    *,
    choices: Iterable[str] | None = None,
    reasoning: bool = False,
    cut_off: bool = False,
) -> Answer | None:
    """The answer that a reply gives, or None if it gives none, or several.

    Args:
        reply: The model's text. Thinking, and a next question that it invents, are passed over.
        match: `numeric`, `math`, `choice`, `text`, `literal` or `exact`. `letter` and
            `likelihood` read as `choice` does.
        choices: The allowed answers, under `choice`. A dict from letters to their texts lets a
            reply name either.
        reasoning: Whether it is a chain of thought, which has its answer at the end.
        cut_off: Whether the token limit ended it.

    Returns:
        A number, some LaTeX, a line of text, a literal's text, or a choice as `choices` spells it.

    Example:
        >>> read_answer("3 + 4 = 7. So the answer is 7.", "numeric")
        7
    """
    rule = rule_of(match)
    answers = _listed(choices) if rule is ChoiceRule else ()
    return rule(answers).read(reply, reasoning=reasoning, cut_off=cut_off)


def is_right(
    reply: str,
    target: Target,
    match: Match,
    *,
    choices: Iterable[str] | None = None,
    reasoning: bool = False,
    cut_off: bool = False,
) -> bool:
    """Whether a reply gives the right answer. This is the grade that every command gives.

    Args:
        reply: The model's text.
        target: The right answer, or a list of answers that are each right.
        match: A rule's name, as in `read_answer`, or a function of the reply and the target.
        choices: As in `read_answer`. A target that is a letter, yes or no needs none.
        reasoning: Whether the reply is a chain of thought.
        cut_off: Whether the token limit ended it.

    Returns:
        True if the answer is right. False if it is wrong, if the reply gives none or, with a
        warning, if the comparison timed out.

    Example:
        >>> is_right("No, it does not.", "false", "choice")
        True
    """
    if callable(match):
        return bool(match(reply, target))
    rule = rule_of(match)
    targets: list[Any] = [rule.target(str(answer)) for answer in accepted(target)]
    answers: Iterable[str] = targets
    if rule is ChoiceRule:
        answers = _listed(usual_choices(targets[0]) if choices is None else choices)
    return rule.accepts(rule(answers).read(reply, reasoning=reasoning, cut_off=cut_off), targets)


def match_name(match: Match) -> str:
    return BY_FUNCTION if callable(match) else match


def rule_of(match: Match) -> type[Rule]:
    """The class of the rule that a match names.

    Where the harness or a user's function says what is right, it is `ExactRule`, and only tells
    answers apart.
    """
    name = match_name(match)
    if name in (BY_HARNESS, BY_FUNCTION):
        return ExactRule
    return RULES[require_choice("matching", name, (*RULES,))]


def _listed(choices: Iterable[str] | None) -> Iterable[str]:
    return choices if isinstance(choices, Mapping) else require_list("choices", choices)
