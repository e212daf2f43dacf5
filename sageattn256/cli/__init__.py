"""The commands of `python -m sageattn256`: one module each, with `add_arguments` and `run`."""
