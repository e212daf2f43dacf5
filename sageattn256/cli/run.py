"""`run`: `enable`, then a program as `__main__`, then the report."""

import argparse
import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from multiprocessing.util import get_temp_dir
from types import ModuleType

from ..router import NO_GPU, SLOWER
from ..router.request import Options
from ..router.sdpa import GRADIENTS
from ..router.stats import Stats
from . import workers

_OPTIONS = "always", "strict", "train", "max_error", "density", "dense_tokens", *Options._fields
_RANKS = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"  # as torchrun and the two MPIs name it
# Libraries with kernels of their own, and what brings their calls here
_BYPASSES = {
    "flash_attn": "pass --flash-attn",
    "flash_attn_interface": "pass --flash-attn",
    "xformers.ops": "choose torch's attention, or SDPA, in its settings",
    "sageattention.quant": "install the sageattention alias in SageAttention's place",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    for flag, summary in {
        "--always": "quantize also where torch is faster",
        "--strict": "raise for a call that cannot be quantized",
        "--train": "also quantize calls that need gradients",
        "--flash-attn": "serve `import flash_attn`, whether or not FlashAttention is installed",
        "-m": "the program is a module, as for python -m",
    }.items():
        parser.add_argument(flag, action="store_true", help=summary)
    add = parser.add_argument
    add("--max-error", type=float, metavar="E", help="go sparse within this error, such as 0.03")
    add("--density", type=float, metavar="D", help="compute this share of the pairs in full")
    add(
        "--dense-tokens",
        type=_span,
        metavar="A:B",
        help="tokens that stay dense under either, as in :512 or --dense-tokens=-256:",
    )
    for name in Options._fields:
        add(f"--{name.replace('_', '-')}", metavar="NAME", help=f"sageattn's {name}")
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")
    parser.set_defaults(refuse=parser.error)


def _span(text: str) -> slice:
    try:
        start, stop = (int(end) if end else None for end in text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a range such as 0:512, got {text!r}") from None
    return slice(start, stop)


def run(args: argparse.Namespace) -> int:
    if not args.program:
        args.refuse("name a script, or a module after -m")
    if not args.m and not os.path.isfile(args.program[0]):
        args.refuse(f"{args.program[0]!r} is no file; a module or a package goes after -m")
    options, folder = {name: getattr(args, name) for name in _OPTIONS}, get_temp_dir()
    try:
        stats = workers.start(options, args.flash_attn, folder)
    except ValueError as error:
        args.refuse(str(error))
    rank = next((os.environ[name] for name in _RANKS if name in os.environ), None)
    if rank in (None, "0"):
        workers.at_exit(_report, stats, folder, rank, args.flash_attn)
    _become(args.program, args.m)
    return 0


def _become(program: list[str], is_module: bool) -> None:
    """Run a program as Python would. It stays `__main__`, for the threads that outlive its code."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"], sys.argv = builtins, program
    path = os.path.abspath(program[0])
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        del sys.path[0]  # it was put there for this command
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)))
    if is_module:
        runpy._run_module_as_main(program[0])  # type: ignore[attr-defined]  # as `python -m` does
    else:
        main.__file__, main.__loader__ = path, (loader := SourceFileLoader("__main__", path))
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def _report(stats: Stats, folder: str, rank: str | None, serves_flash_attn: bool) -> None:
    workers.collect(folder, stats)
    lines = ["sageattn256" + ("" if rank is None else f", on rank {rank}") + ":"]
    lines += [str(stats)] if stats.rows() else _why_no_calls(serves_flash_attn)
    if (reasons := stats.exact) and not stats.quantized:
        lines.append(f"Nothing was quantized: {'; '.join(reasons)}.")
        if NO_GPU in reasons or SLOWER in reasons:
            lines.append("--always quantizes also where that is slower.")
    if GRADIENTS in reasons:
        lines.append("--train quantizes calls that need gradients, where that is faster.")
    print("\n".join(lines), file=sys.stderr)


def _why_no_calls(serves_flash_attn: bool) -> list[str]:
    lines = [
        "Nothing was quantized: no attention call arrived. The program made none, has a kernel or a"
        " patch of its own, or left the work to a subprocess."
    ]
    for name, advice in _BYPASSES.items():
        if sys.modules.get(name) and not (serves_flash_attn and name == "flash_attn"):
            lines.append(f"It imported {name.partition('.')[0]}. If it attends by that, {advice}.")
    return lines
