"""Released names, arguments, defaults and flags stay. `public.txt` lists them, one on each line."""

import importlib
import inspect
import pathlib

from absl import flags

from tfinputs.cli.main import COMMANDS

MODULES = [
    "tfinputs",
    "tfinputs.hashing",
    "tfinputs.ops",
    *(f"tfinputs.recipes.{name}" for name in ("factors", "gan", "grounding", "streams", "video")),
]


def arguments(name, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Exceptions have no signature.
        return
    for place, parameter in enumerate(p for p in parameters if p.name != "self"):
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
        default = parameter.default
        shown = "" if default is parameter.empty else f"={getattr(default, '__name__', default)!r}"
        yield f"{name}({position}{parameter.name}{shown})"


def members(name, value, public):
    yield name
    if callable(value):
        yield from arguments(name, value)
    if not inspect.isclass(value):
        return
    # What a public base class has is listed once, there.
    bases = [base for base in value.__mro__[1:] if base in public]
    yield from (f"{name} is a {base.__name__}" for base in bases)
    for key, member in inspect.getmembers(value):
        owner = next((base for base in value.__mro__ if key in vars(base)), object)
        is_field = key in getattr(value, "__dataclass_fields__", ())
        is_own = owner.__module__.startswith("tfinputs") and not any(hasattr(b, key) for b in bases)
        if is_own and not is_field and not key.startswith("_") and not key.endswith("__"):
            yield f"{name}.{key}"
            if inspect.isroutine(member) and callable(member):
                yield from arguments(f"{name}.{key}", member)


def surface():
    values = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    classes = [value for value in values.values() if inspect.isclass(value)]
    for name, value in values.items():
        yield from members(name, value, classes)
    for command in COMMANDS:
        defined = flags.FlagValues()
        importlib.import_module(f"tfinputs.cli.{command}").define_flags(defined)
        yield from (f"tfinputs {command} --{key}={defined[key].default!r}" for key in defined)


def test_the_public_interface_is_what_is_listed():
    listed = pathlib.Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines()
    found = set(surface())
    assert not set(listed) - found, "These are released and must stay. Put them back."
    assert not found - set(listed), "Make these private, or add them to public.txt for good."
