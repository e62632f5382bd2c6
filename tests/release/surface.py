"""What users' programs may lean on: public names, arguments, defaults and flags, as plain data.

At a release, store it for good: `python -m tests.release.surface > tests/release/COMMIT.json`.
"""

import argparse
import importlib
import inspect
import json
import runpy
import sys
from functools import cached_property
from pathlib import Path
from unittest import mock

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
MODULES = ["", ".nn", ".optim", ".optim.lr_scheduler", ".random", ".testing", ".onnx", ".onnx.backend"]
MODULES += [".distributed"]
# Documented, though in no `__all__`.
OTHER_NAMES = [
    "graphc.__version__", "graphc.cli.main", "graphc.backends.describe_devices", "llama.load",
    "llama.Decoder", "llama.DEFAULT_MODEL", "llama.FILES", "model_files.model_folder",
]  # fmt: skip
SCRIPTS = ["embed", "generate", "train_digits", "train_gpt"]
_PLUMBING = {
    "node",
    "history",
    "storage",
    "__init__",
    "__post_init__",
    "__replace__",
    "__setattr__",
    "__delattr__",
}


def find(name):
    """The longest prefix that imports is the module."""
    parts = name.split(".")
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        found = importlib.import_module(parts[0])
        for at, part in enumerate(parts[1:], 2):
            found = (
                getattr(found, part)
                if hasattr(found, part)
                else importlib.import_module(".".join(parts[:at]))
            )
    return found


def _spelt(default):
    if isinstance(default, np.dtype):
        return repr(str(default))
    return default.__name__ if callable(default) and hasattr(default, "__name__") else repr(default)


def _arguments(function):
    """Each one's name, kind, and default if it has one."""
    return [
        [part.name, part.kind.name, *([] if part.default is part.empty else [_spelt(part.default)])]
        for part in inspect.signature(function).parameters.values()
    ]


def _is_public(member, owner):
    if member.startswith("_"):
        return (
            member not in _PLUMBING
            and member.startswith("__")
            and inspect.isfunction(getattr(owner, member, None))
        )
    return owner.__name__ != "Dim" and member not in _PLUMBING  # a dim offers only its operators


def _members(owner):
    ours = [base for base in owner.__mro__ if base.__module__.partition(".")[0] in ("graphc", "llama")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if _is_public(name, owner))


def describe(name):
    """The entries for one public name, and for its members if it is a class."""
    found = find(name)
    if not inspect.isclass(found):
        return {name: {"arguments": _arguments(found)} if inspect.isfunction(found) else {}}
    if issubclass(found, BaseException):
        return {name: {"bases": [base.__name__ for base in found.__mro__[1:-3]]}}
    return {name: {"arguments": _arguments(found)}} | _describe_members(name, found)


def _describe_members(name, found):
    entries = {}
    for member in _members(found):
        value = inspect.getattr_static(found, member, None)
        is_method = not isinstance(value, property | cached_property) and inspect.isroutine(
            getattr(found, member, None)
        )
        entries[f"{name}.{member}"] = {"arguments": _arguments(getattr(found, member))} if is_method else {}
    return entries


def results():
    """What public functions return. Their classes have no public name, but their members do."""
    gc = find("graphc")
    x = gc.tensor([1.0, 2.0], "float64")
    program = gc.compile(x * x)
    made = {
        "compare()": gc.compare(x * x, device="reference"),
        "check_grad()": gc.testing.check_grad(gc.exp, [np.ones(2)], device="reference"),
        "diff()": gc.testing.diff(gc.exp, [(2,)], devices=["reference"]),
        "Program.stats": program.stats,
        "Program.profile()": program.profile(),
        "Tensor.at[]": x.at[0],
    }
    return {
        key: entry
        for name, value in made.items()
        for key, entry in _describe_members(name, type(value)).items()
    }


def _flags(command, parser):
    entries, positionals = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                entries |= {f"{command} {name}": {}} | _flags(f"{command} {name}", inner)
            continue
        positionals += not action.option_strings
        for flag in action.option_strings or [f"#{positionals}"]:
            entries[f"{command} {flag}"] = {
                "takes": [type(action).__name__, action.nargs],
                "default": repr(action.default).replace("PosixPath", "Path").replace("WindowsPath", "Path"),
                "required": action.required,
                "choices": action.choices and [str(choice) for choice in action.choices],
            }
    return entries


class _Parsing(BaseException):
    pass


def _parser_of(start):
    """The parser that `start` is about to use."""

    def stop(parser, *_):
        raise _Parsing(parser)

    try:
        with (
            mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
            mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        ):
            start()
    except _Parsing as parsing:
        return parsing.args[0]
    raise AssertionError("nothing was parsed")


def commands():
    entries = _flags("$ graphc", _parser_of(find("graphc.cli.main")))
    for script in SCRIPTS:
        path = str(EXAMPLES / f"{script}.py")
        entries |= _flags(
            f"$ {script}.py", _parser_of(lambda path=path: runpy.run_path(path, run_name="__main__"))
        )
    return entries


def surface():
    names = [f"graphc{module}.{name}" for module in MODULES for name in find(f"graphc{module}").__all__]
    named = {key: entry for name in names + OTHER_NAMES for key, entry in describe(name).items()}
    return named | results() | commands()


def _argument_breaks(old, new):
    by_name = {name: (at, kind, default) for at, (name, kind, *default) in enumerate(new)}
    new_kinds = [kind for _, kind, *_ in new]
    for at, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in new_kinds or (kind == "VAR_POSITIONAL" and new_kinds.index(kind) != at):
                yield f"*{name} is gone or has moved"
            continue
        if kind == "POSITIONAL_ONLY" and at < len(new):
            name = new[at][0]
        if name not in by_name:
            yield f"{name} is gone"
            continue
        new_at, new_kind, new_default = by_name.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind != "KEYWORD_ONLY" and new_at != at):
            yield f"{name} is passed in another way"
        if default and default != new_default:
            yield f"{name} defaulted to {default[0]}"
    for name, (_, kind, default) in by_name.items():
        if not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def breaks(old, new):
    """Every way in which a program written against `old` would fail with `new`. Additions are none."""
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        if "arguments" in was:
            found = (
                _argument_breaks(was["arguments"], now["arguments"]) if "arguments" in now else ["no call"]
            )
            yield from (f"{name}: {text}" for text in found)
        yield from (
            f"{name} is no {base}" for base in was.get("bases", ()) if base not in now.get("bases", ())
        )
        if "takes" in was:
            yield from (f"{name} has another {key}" for key in ("takes", "default") if was[key] != now[key])
            if now["choices"] and not (was["choices"] and {*was["choices"]} <= {*now["choices"]}):
                yield f"{name} has fewer choices"
    for name, now in new.items():
        command = name.rpartition(" ")[0]
        if now.get("required") and not old.get(name, {}).get("required") and f"{command} -h" in old:
            yield f"{name} is now required"


if __name__ == "__main__":
    print(
        "{",
        ",\n".join(f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in surface().items()),
        "}",
        sep="\n",
    )
