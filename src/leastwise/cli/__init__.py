"""The command line: it translates arguments for the Python interface, and prints."""

import errno
import gc
import io
import os
import signal
import sys
import threading

from leastwise.errors import LeastwiseError, require
from leastwise.formatting import escape_unprintable

_INTERRUPTED_EXIT_STATUS = 130  # the status that shells give to a program stopped by Ctrl-C


def _resend_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Signal again after a KeyboardInterrupt in a finalizer, which Python discards."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):  # stop as for Ctrl-C, so that temporary files are removed
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
            signal.signal(getattr(signal, name), signal.default_int_handler)
    sys.unraisablehook = _resend_interrupt
    # Imports allocate many long-lived objects: garbage collection, then and at exit, takes 20% of a short run.
    gc.set_threshold(200_000)
    try:
        _run_app()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_STATUS)
    except LeastwiseError as error:
        lines = [escape_unprintable(line) for line in str(error).split("\n")]
        if "`" in str(error):
            lines.append(
                "Put 'single quotes' round an argument with backticks: inside double quotes, a shell runs them."
            )
        sys.exit("leastwise: " + "\n".join(lines))
    except OSError as error:
        # On Windows, writing to a closed pipe fails with EINVAL.
        is_closed_pipe = error.errno == errno.EPIPE or (error.errno == errno.EINVAL and sys.platform == "win32")
        is_write_error = is_closed_pipe or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)
        if not is_write_error or error.filename:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again at exit
        sys.exit(1 if is_closed_pipe else f"leastwise: Cannot write to standard output: {error.strerror}.")
    finally:
        gc.freeze()


def _run_app() -> None:
    require(sys.stdout is not None, "Standard output is closed. To discard it, send it to the null device.")
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            # A redirected stream would otherwise get the locale's encoding, which on Windows is a legacy code page.
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors=errors)
    from leastwise.cli.commands import app

    try:
        app(prog_name="leastwise")
    finally:
        sys.stdout.flush()
