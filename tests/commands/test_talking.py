"""`jaxloop generate` and `jaxloop chat`."""

import io
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.generation.replying import Replier
from jaxloop.generation.text import ReplyText
from jaxloop.server.choices import ReplyParts
from jaxloop.utils.terminal import printable
from tests import reference
from tests.checkpoints import STOP_IDS, byte_tokenizer
from tests.recording import Recorder

LOOP = "block:2:5x2"
FLAGS = ["--max-new-tokens=8", "--mesh=data=1"]
BYTES = Chat(byte_tokenizer())


def their_reply(folder, schedule, text):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs = reference.load(folder, reference.PATHS[schedule])
    return tokenizer.decode(reference.greedy(theirs, tokenizer.encode(text).ids, 8, STOP_IDS))


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


@pytest.mark.parametrize("raw", [False, True])
def test_generate_shows_transformers_replies(cli, saved, raw):
    more = ["--raw", "--layout", "separate"] * raw
    shown = cli("generate", "Hi", "--model", saved(), "--loop", LOOP, *FLAGS, *more).out
    text = "Hi" if raw else turn("user", "Hi") + "<|im_start|>assistant\n"
    assert shown.replace("[cut off at 8 tokens]\n", "") == "".join(
        f"--- {schedule}, {steps} steps\n{printable(their_reply(saved(), schedule, text))}\n"
        for schedule, steps in (("none", 8), (LOOP, 11))
    )
    assert shown.endswith("[cut off at 8 tokens]\n")


def test_replies_stay_text_in_the_terminal():
    assert printable("[bold]x\x1b[2J\n") == "[bold]x\\x1b[2J\n"


def test_each_loop_keeps_its_own_conversation_and_reuses_its_cache(cli, saved, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n/clear\nThree\n/exit\nFour\n"))
    recorder, system = Recorder(), "Be brief. " * 40
    monkeypatch.setattr("jaxloop.engine.engine.Stopwatch", lambda: recorder)
    shown = cli(
        "chat", "--model", saved(), "--loop=none", "--loop", LOOP, "--system", system, *FLAGS
    )
    expected, pasts = "", {}
    for message in ("One", "Two", "Three"):
        for schedule, steps in ("none", 8), (LOOP, 11):
            past = pasts[schedule] if message == "Two" else turn("system", system)
            past += turn("user", message)
            reply = their_reply(saved(), schedule, past + "<|im_start|>assistant\n")
            pasts[schedule] = past + turn("assistant", reply)
            expected += (
                f"--- {schedule}, {steps} steps\n{printable(reply)}\n[cut off at 8 tokens]\n"
            )
    assert (shown.code, shown.out) == (0, expected)
    assert 2 * 400 < recorder.prefilled < 2 * 600  # the system prompt once for each loop


def test_ctrl_c_ends_a_reply_and_not_the_conversation(cli, saved, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    usual, calls = Replier.reply, []

    def interrupted_once(self, *arguments):
        calls.append(self)
        if len(calls) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return usual(self, *arguments)

    monkeypatch.setattr(Replier, "reply", interrupted_once)
    shown = cli("chat", "--model", saved(), *FLAGS)
    assert (shown.code, shown.out.count("[interrupted]")) == (0, 1)
    assert shown.out.endswith("[cut off at 8 tokens]\n")
    assert calls[0]._engine.pages_in_use == 0


def test_a_conversation_past_the_context_is_refused(cli, saved, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("x" * 2048))
    shown = cli("chat", "--model", saved(), *FLAGS)
    assert (shown.code, shown.out) == (2, "")
    assert "the context holds 2,048" in shown.err


@given(
    st.text("abé語", max_size=12),
    st.lists(st.text("abé語", min_size=1, max_size=3), max_size=3),
)
def test_the_pieces_join_to_the_text_before_the_first_stop(whole, stops):
    text, parts, ids, pieces = ReplyText(BYTES), ReplyParts(stops), BYTES.encode(whole), []
    for id in ids:
        if not parts.has_stopped:
            pieces.append(parts.add(text.add([id]))[1])
    starts = (whole[:end] for end in range(len(whole) + 1))
    read = next((start for start in starts if any(stop in start for stop in stops)), whole)
    end = min((read.index(stop) for stop in stops if stop in read), default=len(whole))
    rest = "" if parts.has_stopped else parts.add(text.finish(), is_last=True)[1]
    assert "".join(pieces) + rest == whole[:end]
    assert len(pieces) == len(BYTES.encode(read))


@given(st.text("a.< ", max_size=6), st.text("b.< ", max_size=6), st.booleans(), st.integers(1, 9))
def test_no_stop_ends_a_thought(thought, answer, is_open, size):
    parts = ReplyParts(["."], may_think=True, thought_end="</think>" if is_open else None)
    whole = f"{'' if is_open else ' <think>'}{thought}</think>\n\n{answer}"
    shown = []
    for start in range(0, len(whole), size):
        if not parts.has_stopped:
            shown.append(parts.add(whole[start : start + size], is_last=start + size >= len(whole)))
    assert list(map("".join, zip(*shown, strict=True))) == [
        thought,
        answer.lstrip().partition(".")[0],
    ]


def test_a_continuation_and_its_tokens_keep_a_sentencepiece_tokenizers_spaces():
    words = ["▁Hello", "▁world", "▁a", "s"]
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "s"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    chat = Chat(PreTrainedTokenizerFast(tokenizer_object=backend), raw=True)
    assert ReplyText(chat).add([1, 3, 2]) == "worlds a"
    assert ReplyText(chat, after=[0]).add([1, 3, 2]) == " worlds a"
    assert list(map(chat.token, [1, 3])) == [" world", "s"]


@pytest.mark.parametrize(
    "text", ["hi\ufdd0", "<|im_end|> \ufdd1257\ufdd1", "\ufdd0 \ufdd1258\ufdd1"]
)
def test_a_message_can_neither_forge_a_control_token_nor_disable_one(text):
    assert [id for id in BYTES.encode(BYTES.prompt(text)) if id > 255] == [257, 258, 257]
