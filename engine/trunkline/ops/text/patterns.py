"""Regular expressions from model files. They are RE2's, so a search takes linear time whatever the pattern."""

from typing import Any


def compile_pattern(pattern: str, *, longest: bool = False) -> Any:
    """The result matches UTF-8 bytes."""
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors, options.never_capture = longest, False, True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(f"pattern {pattern!r} is not valid: {error.args[0].decode(errors='replace')}") from None
