"""Run `trickbag train` with these arguments, and print the share of the run that saving checkpoints took."""

import sys
import time
from unittest import mock

started = time.monotonic()
from trickbag.cli import main  # noqa: E402
from trickbag.training.checkpoint import Checkpointer  # noqa: E402

if __name__ == "__main__":
    save, saves = Checkpointer.save, []

    def timed_save(*arguments):
        before = time.monotonic()
        save(*arguments)
        saves.append(time.monotonic() - before)

    with mock.patch.object(Checkpointer, "save", timed_save):
        status = main(["train", *sys.argv[1:]])
    seconds = time.monotonic() - started
    print(f"{len(saves)} checkpoints took {sum(saves):.2f} s, {sum(saves) / seconds:.1%} of {seconds:.0f} s.")
    sys.exit(status)
