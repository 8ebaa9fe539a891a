"""The rules that read an answer from a reply and compare it. They never see the right answer."""

from collections.abc import Iterable, Mapping

from eval.tasks.choice import Choice
from eval.tasks.matchers import Answer, Exact, Matcher
from eval.tasks.numeric import Numeric
from jaxloop.errors import require_list
from jaxloop.utils.options import require_choice

BY_PROBABILITY = ("letter", "likelihood")  # the matches that score each choice, with no reply
BY_HARNESS = "lm-eval"  # the match of a task whose own metric says what is right
READER = 2  # the version of these rules, which every record carries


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
        match: `exact`, `numeric` or `choice`. `letter` and `likelihood` read as `choice` does.
        choices: The allowed answers, under `choice`. A dict from letters to their texts lets a
            reply name either.
        reasoning: Whether it is a chain of thought, which has its answer at the end.
        cut_off: Whether the token budget ended it.

    Returns:
        A line of text, a number, or a choice as `choices` spells it.

    Example:
        >>> read_answer("3 + 4 = 7. So the answer is 7.", "numeric")
        7
    """
    rule = matcher(match)
    if rule is not Choice:
        choices = ()
    elif not isinstance(choices, Mapping):
        choices = require_list("choices", choices)
    return rule(choices).read(reply, reasoning=reasoning, cut_off=cut_off)


MATCHERS: dict[str, type[Matcher]] = {
    "exact": Exact,
    "numeric": Numeric,
    **dict.fromkeys(("choice", *BY_PROBABILITY), Choice),
}


def matcher(name: str) -> type[Matcher]:
    if name == BY_HARNESS:
        return Exact
    return MATCHERS[require_choice("matching", name, (*MATCHERS,))]
