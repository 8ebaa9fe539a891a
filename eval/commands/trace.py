"""`jaxloop trace`."""

from typing import Annotated

from typer import Argument

from eval.commands.flags import Out
from eval.commands.printing import print_once
from jaxloop.commands import flags

EPILOG = f"""{flags.SCHEDULES_HELP}
Example:

    jaxloop trace "Two and two make" --raw --loop block:13:17x8 --loop block:13:17x8@step=1/8
"""


def command(
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What the user says to the model.")],
    *,
    checkpoint: flags.ModelOptions,
    loops: flags.Loops = None,
    raw: flags.Raw = False,
    out: Out = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Show what each step does to the hidden state, and whether a loop settles or blows up.

    For the prompt's last token it gives each step's norm, change and cosine to the step before,
    and the tokens that the head would read there. The plain model comes first.
    """
    with hosts.joined() as together:
        from eval.trace import prepare, trace

        with together():
            experiment = prepare(prompt, checkpoint.find(), loops or (), raw=raw)
        report = trace(experiment, out, **vars(device_options))
    print_once(report)
