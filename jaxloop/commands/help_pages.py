"""Help pages with their commands and flags under headings."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

_OWN = "Options"  # of the flags that belong to no dataclass with a `heading`
_LAST = ("Devices", "Several hosts")


def command_with(headings: dict[str, str]) -> type[TyperCommand]:
    """`headings` maps a parameter's name to the heading that it stands under."""

    class Command(TyperCommand):
        def format_options(self, ctx: Any, formatter: Any) -> None:
            sections = defaultdict(list)
            for each in self.get_params(ctx):
                if record := each.get_help_record(ctx):
                    is_flag = each.param_type_name == "option"
                    sections[headings.get(each.name, _OWN) if is_flag else "Arguments"].append(
                        record
                    )
            for heading in sorted(sections, key=lambda name: (name in _LAST, name == _OWN)):
                with formatter.section(heading):
                    formatter.write_dl(sections[heading])

    return Command


def group_with(headings: dict[str, list[str]]) -> type[TyperGroup]:
    """`headings` maps each heading to the names of its commands."""

    class Group(TyperGroup):
        def format_commands(self, ctx: Any, formatter: Any) -> None:
            for heading, names in headings.items():
                rows = [(f"{n:8}", self.commands[n].get_short_help_str(100)) for n in names]
                with formatter.section(heading):
                    formatter.write_dl(rows)

    return Group
