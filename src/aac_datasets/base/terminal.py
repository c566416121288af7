"""Print the control characters of file names, captions and ids as escape sequences."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# C0 and C1 controls except tab and line feed; the line separators; the bidirectional controls.
_CONTROL = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_CONTROL_IN_TEXT, _CONTROL_IN_FIELD = re.compile(f"[{_CONTROL}]"), re.compile(rf"[\t\n{_CONTROL}]")
# What tqdm writes to redraw a bar: a leading carriage return, or cursor-up sequences alone.
_REDRAW_PREFIX = re.compile(r"\r|(?:\x1b\[A)+\Z|")


def escape_text(text: str) -> str:
    """Escape the control and bidirectional characters of `text`, except tab and line feed."""
    return _CONTROL_IN_TEXT.sub(_escape_match, text)


def escape_field(text: str) -> str:
    """As `escape_text`, but also escape tab and line feed, for one field of a line."""
    return _CONTROL_IN_FIELD.sub(_escape_match, text)


def _escape_match(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


class _EscapingStream:
    """A proxy of a text stream that applies `escape_text` to every write."""

    def __init__(self, stream: TextIO, allow_redraw: bool) -> None:
        self._stream, self._allow_redraw = stream, allow_redraw

    def write(self, text: str) -> int:
        prefix = _REDRAW_PREFIX.match(text) if self._allow_redraw else None
        offset = prefix.end() if prefix else 0
        self._stream.write(text[:offset] + escape_text(text[offset:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def escape_output() -> Iterator[None]:
    """Escape `sys.stdout` and `sys.stderr` in the block, and the traceback if it raises."""
    with (
        redirect_stdout(cast(TextIO, _EscapingStream(sys.stdout, allow_redraw=False))),
        redirect_stderr(cast(TextIO, _EscapingStream(sys.stderr, allow_redraw=True))),
    ):
        try:
            yield
        except Exception:
            sys.excepthook = _print_traceback
            raise


def _print_traceback(*exc_info: Any) -> None:
    import traceback

    sys.stderr.write(escape_text("".join(traceback.format_exception(*exc_info))))
