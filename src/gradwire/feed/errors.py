"""The failure that is the data's own."""

import traceback

from gradwire.errors import Error

# A dataset that calls sys.exit() has failed like any other.
FAILURES = (Exception, SystemExit)


class DatasetError(Error):
    """The source or `collate_fn` raised, or killed the process that ran it.

    `index` is the sample to blame, or None when no single sample is.
    """

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


def blame(action: str, error: BaseException, index: int | None = None) -> DatasetError:
    """Wraps `error`, with its traceback as text, since that is all that can leave a feeder."""
    summary = "".join(traceback.format_exception_only(error)).strip()
    message = f"{action} raised {summary}\n\n{''.join(traceback.format_exception(error)).rstrip()}"
    # File names may hold lone surrogates, which no wire format takes.
    return DatasetError(message.encode(errors="backslashreplace").decode(), index)
