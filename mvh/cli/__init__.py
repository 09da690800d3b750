"""The entry point of the `mvh` command: it runs one subcommand, and turns errors into messages and exit statuses.

Heavy libraries are imported only once a subcommand runs, so that `mvh --help` is instant.
"""

import gc
import importlib
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from mvh.cli.arguments import parse
from mvh.cli.console import forget_notes, note, say
from mvh.errors import DivergenceError

_USER_ERRORS = (ValueError, OSError, ImportError, NotImplementedError, MemoryError)
"""Exceptions that mean a mistake in the command or its files, as opposed to a failure of mvh."""
_CACHE_BYTES = 64 * 2**20
"""The size limit of the compilation cache. JAX scans the whole folder to add an entry, so entries must be few."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after "mvh". None takes those of the process, and also allows changes to the whole
            process: tuning the garbage collector, and exiting at once on Ctrl-C.

    Returns:
        The exit status: 0 for success, 1 for a failure, 2 for a user's mistake, or 128 plus the number of a signal.
    """
    args = Namespace()
    try:
        args = parse(sys.argv[1:] if argv is None else list(argv))
        if argv is None:
            # Imports and JAX's tracing make a million long-lived objects, which frequent collections scan in vain.
            gc.set_threshold(100_000)
        _run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        resume = " Run the same command to resume." if getattr(args, "checkpoint", None) else ""
        print(f"\nmvh: interrupted.{resume}", file=sys.stderr, flush=True)
        if argv is None:
            # XLA may still be compiling in another thread, and would crash as the interpreter shuts down.
            os._exit(130)
        return 130
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python flushes standard output again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("MVH_DEBUG"):
            raise
        message, status = _explain(error, args)
        say(f"mvh: error: {message}")
        return status
    return 0


def _run(args: Namespace) -> None:
    """Import the command's function and call it, with every warning shown as a note."""
    _cache_compilations()
    forget_notes()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")
    module, function = args.run.split(":")
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: note(str(message))
        getattr(importlib.import_module(f"mvh.cli.{module}"), function)(args)


def _explain(error: Exception, args: Namespace) -> tuple[str, int]:
    """Return the message and the exit status for an error."""
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}.", 2
    if isinstance(error, MemoryError):
        return "out of memory. Use fewer rows or columns, or a smaller model.", 2
    if isinstance(error, _USER_ERRORS):
        return str(error), 2
    if isinstance(error, DivergenceError):
        return str(error), 1
    first_line = str(error).strip().partition("\n")[0]
    what = f"{type(error).__name__}: {first_line}"
    if isinstance(error, TypeError) and getattr(args, "set", None):
        return f"check the values in --set {' '.join(args.set)} ({what}).", 2
    return f"unexpected {what}. Run again with MVH_DEBUG=1 to see where.", 1


def _cache_compilations() -> None:
    """Turn on JAX's compilation cache, unless the user has configured it. This must run before JAX is imported."""
    if "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mvh"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # There is no home folder, or it is read-only.
        return
    if os.access(folder, os.W_OK):
        # Not "jax", where 0.1.0 wrote: JAX can't evict entries that were written without a size limit.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
