"""``python -m benchmarks NAME``: run an experiment, or resume it, and write its report."""

import argparse
import os
from pathlib import Path

from benchmarks import (
    calibration,
    correction,
    cosmology,
    diagnostics,
    families,
    interfaces,
    latent,
    likelihoods,
    models,
    references,
    sbibm,
    scale,
    summaries,
    tails,
    unseen,
)

EXPERIMENTS = {
    "sbibm": sbibm,
    "unseen": unseen,
    "calibration": calibration,
    "interfaces": interfaces,
    "correction": correction,
    "tails": tails,
    "cosmology": cosmology,
    "references": references,
    "families": families,
    "summaries": summaries,
    "latent": latent,
    "models": models,
    "scale": scale,
    "diagnostics": diagnostics,
    "likelihoods": likelihoods,
}


def main(arguments: list[str] | None = None) -> None:
    # The peers' processes share the accelerator with this one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(dest="name", required=True)
    for name, experiment in EXPERIMENTS.items():
        command = commands.add_parser(name, help=experiment.__doc__, description=experiment.__doc__)
        command.add_argument("--runs", type=Path, default=Path("runs"), help="folder of finished work")
        experiment.add_arguments(command)
    options = parser.parse_args(arguments)
    folder = options.runs / options.name
    folder.mkdir(parents=True, exist_ok=True)
    report = EXPERIMENTS[options.name].run(options, folder)
    (folder / "report.md").write_text(
        f"# `python -m benchmarks {options.name}`\n\n{report}\n", encoding="utf-8"
    )
    print(f"{report}\n\nSaved in {folder}")


if __name__ == "__main__":
    main()
