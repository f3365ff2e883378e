"""Print what programs can call in the checkout that is the working folder.

python tests/signatures.py > tests/releases/COMMIT.json
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

OURS = "transformer", "train", "translate", "extras", "transformer_translator"
SCRIPTS = "transformer", "train", "translate", "extras.prepare"
ALIASES = "train:tf train:translate train:compat translate:tf translate:compat".split()
ALIASES += ["extras.prepare:compat"]  # a script's own imports


def parameters(thing):
    """As in a def: "a", "b=" for one with a default, "*c" if keyword-only, "..." for any more."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        "..."
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        else "*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in found
    ]


def members(path, owner):
    """The names in a module or class that are ours; and in the classes and modules among them."""
    for name, thing in vars(owner).items():
        home = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
        is_ours = str(home).split(".")[0] in OURS
        if name.startswith("_") or not (is_ours or name.isupper()) or f"{path}:{name}" in ALIASES:
            continue
        if ":" not in path or home == getattr(owner, "__module__", owner.__name__):
            yield f"{path}:{name}", " ".join(parameters(thing) if is_ours else [])
            has_members = inspect.isclass(thing) or inspect.ismodule(thing)
            if is_ours and has_members and path.count(":") < 2:
                yield from members(f"{path}:{name}", thing)


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    found = {}
    for script in SCRIPTS:
        found.update(members(script, importlib.import_module(script)))
    print(json.dumps(found, indent=0))
