"""Describes functions and commands as plain data. released/interface.json holds 0.1.0's."""

import argparse
import importlib
import inspect
import pkgutil


def parameters(name):
    """The name, kind and default of each parameter. A default is its repr, or None."""
    found = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def flags(command):
    """What a command line can rely on for each flag and positional argument."""
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"sageattn256.cli.{command}").add_arguments(parser)
    return {
        name: {
            "nargs": action.nargs,
            "required": action.required,
            # These two depend on the machine.
            "default": None if action.dest in ("device", "jobs") else str(action.default),
            "choices": action.choices and list(action.choices),
        }
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }
