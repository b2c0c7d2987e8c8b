"""The failures and warnings that reach the user as one line."""

import sys
from contextlib import suppress


class UserError(ValueError):
    """Bad input, or a fault in the environment. The message names the cause."""

    exit_code = 2


class StopRequested(BaseException):
    """A signal ended the job before it finished. Like KeyboardInterrupt, it passes through `except Exception`."""

    exit_code = 75  # EX_TEMPFAIL: the same command resumes the job


def format_error(error: BaseException) -> str:
    """A library's message on one line."""
    return " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__


def summarize_error(error: BaseException) -> str:
    """The first line of a message that runs to pages, as those of the compiler and of CUDA do."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def log_warning(text: str) -> None:
    with suppress(OSError):
        print(f"warning: {text}", file=sys.stderr, flush=True)
