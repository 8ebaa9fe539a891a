"""`jaxloop plan`."""

import math
from collections.abc import Sequence
from typing import Annotated

from typer import Option

from jaxloop.commands import flags, least_time
from jaxloop.defaults import ANSWER_TOKENS, fitted_token_limit
from jaxloop.devices import gpu_share
from jaxloop.devices.hardware import PLATFORMS
from jaxloop.devices.published import published, usable_bytes
from jaxloop.errors import InputError
from jaxloop.schedule import Schedule
from jaxloop.schedule.notation import joined_ranges
from jaxloop.schedule.spans import range_text
from jaxloop.training.recipe import Learning
from jaxloop.utils.options import parse_mesh, require_choice
from jaxloop.utils.units import with_prefix

EPILOG = f"""{flags.SCHEDULES_HELP}
Examples:

    jaxloop plan --model Qwen/Qwen2.5-72B-Instruct --platform tpu --devices 32 --device-memory 32
    jaxloop plan --model Qwen/Qwen2.5-72B-Instruct --device h100 --quantize int4 --batch-size 8
"""

_LEGEND = """
Memory is one device's peak if every reply reaches its token limit. Working memory is an estimate
of the rest: spare pages, temporaries, and the old cache while a larger one is filled."""
_DEFAULT_BATCH = """\
The default batch is how many such prompts start at once. As replies fill the memory, some wait."""
_TRAINING = "Training is a rough total for the batch in one pass. tune splits one that is too big."


def command(
    *,
    checkpoint: flags.ModelOptions,
    loops: flags.Loops = None,
    batch_size: Annotated[int, Option(metavar="N", min=1, help="Sequences in a batch.")] = 1,
    prompt_tokens: Annotated[int, Option(metavar="N", min=1, help="Tokens in a prompt.")] = 192,
    max_new_tokens: flags.MaxNewTokens = None,
    learn: Annotated[
        str | None,
        Option(metavar="KINDS", help="Add the memory of training these, as in tune."),
    ] = None,
    rank: flags.Rank = None,
    device: flags.Device = None,
    platform: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Plan for cpu, gpu or tpu.",
            show_default="the attached one, or gpu with --device-memory",
        ),
    ] = None,
    devices: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=65_536,
            help="Plan for so many devices, on the default mesh.",
            show_default="the attached ones, or 1 of other hardware",
        ),
    ] = None,
    device_memory: Annotated[
        float | None,
        Option(metavar="GB", help="The memory of each.", show_default="the attached ones'"),
    ] = None,
    device_options: flags.DeviceOptions,
) -> None:
    """Show a schedule's path, its memory on each device and its FLOPs.

    It reads the config alone: no weights are downloaded, and the hardware need not be attached.
    The plain model is shown for comparison.
    """
    from jaxloop.checkpoint.hf_config import read_config, stores_bfloat16

    mesh = device_options.mesh
    if learn is None and rank is not None:
        raise InputError("--rank is that of a training. Give --learn too, as in --learn lora.")
    learning = None if learn is None else Learning.of(learn, rank)
    if platform is not None:
        platform = require_choice("platform", platform.lower(), (*PLATFORMS,))
    known = None if device is None else published(device)
    if known is not None:
        if platform not in (None, known.platform):
            raise InputError(f"The {device} is no {platform}. Leave out --platform.")
        platform = known.platform
        device_memory = known.gigabytes if device_memory is None else device_memory
    if device_memory is not None and not 0 < device_memory < 100_000:
        raise InputError(f"--device-memory is in GB, as in 80, and {device_memory:g} is not.")
    if mesh is not None and devices not in (None, math.prod(parse_mesh(mesh))):
        raise InputError(f"The mesh {mesh} does not have {devices} devices. Give only one of them.")
    source = checkpoint.find()
    config = read_config(source)
    schedules = flags.schedules(["none"], loops or [config.stack.default_loop], None, config)
    token_limit = fitted_token_limit(config, prompt_tokens, max_new_tokens, ANSWER_TOKENS)

    from jaxloop.devices import backend
    from jaxloop.devices.memory import warn_if_plan_unreliable
    from jaxloop.devices.sharding import data_size, mesh_text, model_size
    from jaxloop.engine.footprint import Footprint
    from jaxloop.engine.workload import Workload
    from jaxloop.model.cost import Bound, Cost
    from jaxloop.model.parameters import parameter_count
    from jaxloop.placement import Placement
    from jaxloop.training.memory import training_bytes
    from jaxloop.training.starting_weights import layers_by_kind, starting_weights
    from jaxloop.utils.terminal import print_figures

    platform, count, memory = _hardware(platform, device_memory)
    if mesh is None and memory is None and (devices or 1) > 1:
        raise InputError("The default mesh follows the memory. Give --device-memory, or --mesh.")
    is_attached = device_memory is None and platform == backend.hardware().platform
    with backend.assuming(None if is_attached else platform):
        placement = Placement.unplaced(
            config, device_options.dtype, device_options.layout, device_options.quantize
        )
        if mesh is None:
            placement = placement.fitted(devices or count, memory)
        else:
            placement = placement.on_abstract_mesh(*parse_mesh(mesh))
        if learn is None:
            placement = placement.compacted(stores_bfloat16(source))
        if is_attached:
            warn_if_plan_unreliable(placement.dtype)
        footprint = Footprint(placement)
        weights = placement.weight_bytes()
        cost = Cost(placement.abstract_model())
        sizes = data_size(placement.mesh), model_size(placement.mesh)
        table = []
        for schedule in schedules:
            workload = Workload.of(schedule, prompt_tokens, token_limit, batch_size)
            need = footprint.need(workload, footprint.unlimited(workload, batch_size))
            total = weights + sum(need)
            memories = {"weights": weights, **need._asdict(), "total": total}
            row = {"schedule": str(schedule), "steps": str(workload.steps)}
            row |= {name: with_prefix(size, "B") for name, size in memories.items()}
            row["FLOPs a reply"] = with_prefix(
                cost.flops(schedule, prompt_tokens, token_limit), "FLOP"
            )
            if known is not None:
                bound = Bound(cost, known.rates, placement.quantize, *sizes)
                seconds = bound.of_replies(
                    schedule, {range(prompt_tokens): batch_size}, token_limit
                )
                row["least time"] = least_time.shown(seconds)
            if learning is not None:
                trained = schedule
                if schedule.repeated_layers and not schedule.weights:
                    model, layers = placement.abstract_model(), layers_by_kind(learning, schedule)
                    starts = starting_weights(model, layers, schedule, learning.rank or 0, [0])
                    trained = schedule.with_weights(*starts)
                rows_per_replica = -(-batch_size // data_size(placement.mesh))  # rounded up
                tokens = rows_per_replica * prompt_tokens
                total = weights + training_bytes(placement, trained, tokens)
                row["training"] = with_prefix(total, "B")
            if memory is not None:
                row["fits"] = "yes" if total <= memory else "no"
                row["default batch"] = str(footprint.default_batch(workload, memory - weights))
            table.append(row)

    size = f"{config.num_layers} layers, {parameter_count(config):,} parameters"
    usable = "" if memory is None else f", of which JAX may use {with_prefix(memory, 'B')} each"
    print(f"Model: {source.name}, {size}, {placement.precision}, {placement.layout}")
    print(f"Mesh:  {mesh_text(placement.mesh)}, on {device or platform} devices{usable}")
    print(
        f"Batch: {batch_size}, with {prompt_tokens} prompt tokens and {token_limit} new ones each\n"
    )
    print_figures(list(table[0]), [[list(row.values()) for row in table]])
    print(_LEGEND if memory is None else f"{_LEGEND}\n{_DEFAULT_BATCH}")
    if device is not None:
        print(least_time.legend("the batch's replies", math.prod(sizes), device))
    if learn is not None:
        print(_TRAINING if memory is None else f"{_TRAINING}\nFits is about that total.")
    if platform == "gpu" and memory is not None:
        print(gpu_share.LEGEND)
    if platform == "gpu" and not (is_attached or known) and placement.dtype.name == "bfloat16":
        print("This is for Ampere or later. An older GPU widens bfloat16, and needs more.")
    for schedule in schedules:
        if schedule.units:  # the name of any other spells its path out
            print(f"\nPath of {schedule}: {_path_text(schedule)}")


def _path_text(schedule: Schedule) -> str:
    """The path as ranges of layers, with each unit's passes. Of many units, only the outer ones."""
    path, parts, reached = schedule.path, [], 0
    for unit in schedule.units:
        one_pass = " ".join(_ranges(path[unit.start : unit.after(1)]))
        parts += [*_ranges(path[reached : unit.start]), f"({one_pass})x{unit.span.passes}"]
        reached = unit.stop
    parts += _ranges(path[reached:])
    return " ".join(parts if len(parts) <= 8 else [*parts[:3], "...", *parts[-3:]])


def _ranges(layers: Sequence[int]) -> list[str]:
    return list(map(range_text, joined_ranges(range(layer, layer + 1) for layer in layers)))


def _hardware(platform: str | None, gigabytes: float | None) -> tuple[str, int, int | None]:
    """The platform, its number of devices, and the bytes that JAX may use on each, if known."""
    import jax

    from jaxloop.devices.memory import device_memory

    if gigabytes is not None:
        platform = platform or "gpu"
        return platform, 1, usable_bytes(platform, gigabytes)
    if platform in (None, jax.default_backend()):
        return jax.default_backend(), jax.device_count(), device_memory()
    return str(platform), 1, None
