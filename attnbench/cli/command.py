"""How every subcommand reads its options and prints its help."""

import re
from collections import Counter
from typing import Any

from typer.core import TyperCommand

_RANGE = re.compile(r"(; )?(?:[\d.]+<=?)?x[<>]=?[\d.]+")  # Typer's way to write a number's limits


class Command(TyperCommand):
    """Its epilog holds examples, one a line. An option's `rich_help_panel` names its group."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would keep only the last value of an option that is repeated."""
        given: Counter[Any] = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, times in given.items():
            if times > 1 and not (option.multiple or option.is_flag):
                ctx.fail(f"{' / '.join(option.opts)} is given {times} times, and takes one value.")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (param for param in self.params if param.param_type_name == "argument")
        return [*(str(one.metavar) if one.required else f"[{one.metavar}]" for one in arguments), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                term, text = record[0], _RANGE.sub("", record[1]).replace("[]", "")
                if param.param_type_name == "argument":
                    groups["Arguments"].append((str(param.metavar), text.replace("[required]", "")))
                else:
                    term = re.sub(r"<(.*)>", lambda kind: kind[1] if "|" in kind[1] else kind[1].upper(), term)
                    groups.setdefault(getattr(param, "rich_help_panel", None) or "Options", []).append((term, text))
        groups["Options"] = groups.pop("Options")
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in (self.epilog or "").splitlines()))
