"""How a config names code, and what it writes for code that it cannot name."""

from __future__ import annotations

import json
import pkgutil
import re
import sys
from typing import Any, TypeGuard

from graphrl.errors import InputError
from graphrl.settings import require_known

CUSTOM = "custom"


def as_setting(value: object) -> Any:
    """A value as it comes back from a file. Code and other objects come back as "custom"."""
    return json.loads(json.dumps(value, default=lambda _: CUSTOM))


def import_path(code: object) -> str | None:
    """``"module:Class"`` for a class or function that another process can import."""
    name = getattr(code, "__qualname__", "")
    packages = getattr(code, "__module__", "").split(".")
    for depth in range(1, len(packages) + 1):  # the shortest path is the public one
        module = ".".join(packages[:depth])
        if name and module != "__main__" and getattr(sys.modules.get(module), name, None) is code:
            return f"{module}:{name}"
    return None


def is_import_path(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.]*:\w+", name))


def import_named(name: object, what: str) -> Any:
    """Undo :func:`import_path`. This runs the module's code."""
    if not is_import_path(name):
        raise InputError(f"{what} must be 'module:Class' or 'module:function', got {name!r}.")
    if "" not in sys.path:
        sys.path.append("")  # a console script does not look in the current folder
    try:
        return pkgutil.resolve_name(name)
    except ImportError as error:
        raise ImportError(
            f"Cannot import the {what} {name!r}: {error}. A module is named without .py, and is "
            "looked for in the current folder and on PYTHONPATH."
        ) from None
    except AttributeError:
        module, _, attribute = name.partition(":")
        if module in sys.modules:  # else the module's own code failed
            require_known(attribute, dir(sys.modules[module]), f"name in {module}:")
        raise
