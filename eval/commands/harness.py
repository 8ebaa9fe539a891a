"""`jaxloop lm-eval`."""

import io
import re
from contextlib import ExitStack, redirect_stdout
from functools import partial
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Argument, Option

from eval.tasks.harness import require_harness
from jaxloop.commands import flags
from jaxloop.errors import InputError
from jaxloop.schedule import Schedule
from jaxloop.utils.files import claimed, local_path

PARSING = {"ignore_unknown_options": True}
EPILOG = f"""{flags.SCHEDULES_HELP}
Example:

    jaxloop lm-eval --loop none --loop my-sweep/schedule.json --tasks hellaswag --out scores
"""


def command(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="--tasks NAMES ...", help="Any flags of `lm-eval run`, passed on to it."),
    ] = None,
    *,
    checkpoint: flags.ModelOptions,
    loops: flags.Loops = None,
    system: flags.System = None,
    max_length: Annotated[
        int | None,
        Option(metavar="N", min=2, help="The most tokens at once.", show_default="the context"),
    ] = None,
    thinking: Annotated[
        bool | None,
        Option(help="Whether Qwen3's chat template lets it think.", show_default="the template's"),
    ] = None,
    think_end_token: Annotated[
        str | None,
        Option(
            "--think-end-token",
            "--think_end_token",
            metavar="TEXT",
            help="A reply is what follows this text or token id, as in </think>.",
        ),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Where the harness saves its results, if at all.")
    ] = None,
    batch_size: flags.BatchSize = None,
    draft: flags.Draft = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Run lm-evaluation-harness on a looped model, once for each --loop.

    It needs the extra jaxloop[lm-eval]. Flags that are not listed here go to the harness, such as
    --tasks, --limit, --num_fewshot, --apply_chat_template, --include_path and --log_samples.

    With several --loop it also runs none and the controls of any @contrast, for a paired verdict.
    """
    require_harness()
    from jaxloop.checkpoint.hf_config import read_config
    from jaxloop.checkpoint.origin import require_trained_on

    passed = [re.sub("^--[a-z_-]+", _with_underscores, argument) for argument in arguments or ()]
    if system:
        passed += ["--system_instruction", system]
    named = {argument.partition("=")[0] for argument in passed}
    if named & {"--model_args", "-a", "--device"}:
        raise InputError("--model_args and --device are for PyTorch. Use jaxloop's own flags.")
    if not named & {"--tasks", "-t", "--config", "-C"}:
        raise InputError("Name the harness's tasks, as in --tasks hellaswag.")
    if re.search(r"--samples[ =]\d", " ".join(passed)):
        raise InputError("The harness's --samples lists documents. For a number, use --limit.")
    with hosts.joined() as together:
        with together():
            source = checkpoint.find()
            stack = read_config(source).stack
            out_folder = out and str(local_path(out))
            distinct = {Schedule.parse(loop, stack): loop for loop in loops or [stack.default_loop]}
            require_trained_on(source, distinct)
            if len(distinct) > 1:
                controls = [control for loop in distinct for control in loop.contrast_controls]
                for needed in (Schedule.parse(None, stack), *controls):
                    distinct.setdefault(needed, str(needed))
            if len(distinct) > 1 and named & {"--use_cache", "-c"}:
                raise InputError("--use_cache would give every --loop the first one's results.")

        from eval.harness.back_end import LoopedLM
        from eval.harness.running import run_harness
        from jaxloop.devices.hosts import from_first, is_first

        if out_folder:  # checked now, because the harness only logs that it could not save
            from_first(partial(_require_writable, out_folder, len(distinct) > 1))
        # Without --model, the adapter stands as the model, and names its own base.
        adapter = checkpoint.model and checkpoint.adapter
        pretrained = source if adapter else (source.adapter or source)
        model_args: dict[str, Any] = {
            "pretrained": pretrained.name,
            "revision": checkpoint.revision,
            "adapter": adapter,
            **vars(device_options),
            "sequences": batch_size,
            "draft": draft,
            "max_length": max_length,
            "enable_thinking": thinking,
            "think_end_token": think_end_token,
        }
        given = {name: value for name, value in model_args.items() if value is not None}
        with ExitStack() as unseen:
            if not is_first():  # the other hosts run the harness too, and their output is dropped
                out_folder = unseen.enter_context(TemporaryDirectory())
                unseen.enter_context(redirect_stdout(io.StringIO()))
            if out_folder:
                passed += ["--output_path", out_folder]
            runs = {key: run_harness(passed, given | {"loop": distinct[key]}) for key in distinct}
            if len(runs) > 1:
                from eval.harness.verdict import print_verdict  # slow to import

                print_verdict(runs, LoopedLM(**given).loss_on_prose(list(runs)), out_folder)


def _require_writable(folder: str, gets_a_verdict: bool) -> None:
    with claimed(local_path(folder)):
        if gets_a_verdict:
            from eval.harness.verdict import require_no_other_verdict

            require_no_other_verdict(local_path(folder))


def _with_underscores(flag: re.Match[str]) -> str:
    return "--" + flag[0][2:].replace("-", "_")
