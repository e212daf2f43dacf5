"""`python path/to/clone doctor` runs a command from a clone that is not installed."""

import runpy

runpy.run_module("sageattn256", run_name="__main__")
