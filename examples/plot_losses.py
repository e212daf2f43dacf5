"""Draws the held-out losses that runs of train_lora.py printed, each under its file's name.

python examples/plot_losses.py exact.txt 8-bit.txt --output losses.png
"""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure


def read_losses(log: Path) -> dict[int, float]:
    lines = re.findall(r"step +(\d+): held-out loss (\S+)", log.read_text("utf-8"))
    return {int(step): float(loss) for step, loss in lines}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, default=Path("losses.png"))
    args = parser.parse_args(arguments)

    figure = Figure((7, 3.5), layout="constrained")
    axes = figure.subplots()
    for index, log in enumerate(args.logs):
        try:
            losses = read_losses(log)
        except UnicodeDecodeError:
            parser.error(
                f"{log} is not UTF-8; in PowerShell, write it with | Out-File -Encoding utf8"
            )
        if not losses:
            parser.error(f"{log} holds no output of train_lora.py")
        label = f"{log.stem}: {losses[max(losses)]:.5f} at the end".replace("$", r"\$")
        axes.plot(list(losses), list(losses.values()), "--" if index else "-o", label=label)
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend(frameon=False)
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
