"""``python -m docs.write_api`` puts a heading and the signatures above each ``:::`` in api.md."""

import inspect
import pkgutil
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
NEEDS_RLLIB = "graphrl.integrations.rllib.GraphRLModule"
ENTRY = re.compile(
    r"^(?:### .*\n\n```py\n[^`]*```\n\n)?(?P<directive>::: (?P<path>.*)\n(?P<options> .*\n)?)", re.M
)


def signature(name: str, function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return textwrap.fill(f"{name}{inspect.Signature(plain)}", 100, subsequent_indent="    ")


def methods(kind: type, options: str | None) -> list[str]:
    """Those that the page's options list, or else all of its own that have a docstring."""
    listed = re.search(r"\bmembers: \[(.*?)\]", options or "")
    names = re.findall(r"\w+", listed[1]) if listed else [n for n in vars(kind) if n[0] != "_"]
    return [n for n in names if inspect.isroutine(m := getattr(kind, n)) and m.__doc__]


def entry(match: re.Match[str]) -> str:
    name = match["path"].rpartition(".")[2]
    if match["path"] == NEEDS_RLLIB:
        lines = [name]
    elif not inspect.isclass(value := pkgutil.resolve_name(match["path"])):
        lines = [signature(name, value)]
    else:
        lines = [name if value.__init__ is object.__init__ else signature(name, value.__init__)]
        for method in methods(value, match["options"]):
            lines.append(signature(f"{name}.{method}", getattr(value, method)))
    return "\n".join([f"### {name}", "", "```py", *lines, "```", "", match["directive"]])


def current_page() -> str:
    return ENTRY.sub(entry, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
