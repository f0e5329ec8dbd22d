"""The seconds that the report adds to a run, its imports included.

    python benchmarks/report.py DATA --model convnext_tiny --size 224

The network is barely trained, so that there are mistakes enough to fill the page.
"""

import argparse
import tempfile
import time
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import trickbag


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--size", required=True)
    options = vars(parser.parse_args())

    for needed_anyway in ("trickbag.inference.run", "trickbag.data.dataset"):
        import_module(needed_anyway)
    started = time.monotonic()
    import_module("trickbag.tasks.classification.report")
    seconds = {"imports": time.monotonic() - started}
    work = import_module("trickbag.tasks.classification.task").Classification
    write_report = work.write_report

    def timed(*arguments):
        started = time.monotonic()
        write_report(*arguments)
        seconds["writing"] = time.monotonic() - started

    with tempfile.TemporaryDirectory() as folder, patch.object(work, "write_report", timed):
        run = trickbag.train(**options, out=Path(folder, "run"), pretrained=False, epochs=0.05, batch_size=16)
        page = (run.path / "report.html").read_bytes()
    print(
        f"{options['model']}: {seconds['imports']:.2f} s of imports and {seconds['writing']:.2f} s of writing, "
        f"for {len(page) / 1e3:,.0f} kB with {page.count(b'Its class-activation map')} maps"
    )


if __name__ == "__main__":
    main()
