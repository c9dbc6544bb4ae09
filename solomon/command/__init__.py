"""The `solomon` command. PyTorch is imported only once the arguments are in order."""

import io
import os
import sys
import warnings
from importlib import import_module

from solomon.command.arguments import parse


def say(message: object) -> None:
    """Tell the user something, on one line of standard error, from one process."""
    if os.environ.get("RANK", "0") == "0":
        print(" ".join(str(message).splitlines()), file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    args = parse(argv)
    # A thread that spins for long while its partner is off the processor wastes the
    # core that the partner needs. A short spin costs little on a quiet machine.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"note: {message}")
            return import_module(f"solomon.command.{args.command}").main(args) or 0
    except BrokenPipeError:  # the reader of our output, `head` say, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        say(f"solomon: {where}{error.strerror or error}")
    except ValueError as error:
        say(f"solomon: {error}")
    except KeyboardInterrupt:
        say("solomon: interrupted")
        return 130
    return 1
