"""Output files that appear whole or not at all, and never in place of an input."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trunkline.errors import Fail, InvalidArgument


def refuse_overwriting(target: Path, inputs: Iterable[Path]) -> None:
    """Also finds an input under another name: through a link, or in another case on a disk that ignores case."""
    if target.is_dir():
        raise InvalidArgument(f"{target} is a folder; name the file to write")
    if not target.parent.is_dir():
        raise InvalidArgument(f"cannot write {target}: the folder {target.parent} does not exist")
    if target.exists() and any(source.exists() and target.samefile(source) for source in inputs):
        raise InvalidArgument(f"{target} is an input of this command; write to another file")
    if target.exists() and not target.is_file():
        raise InvalidArgument(f"{target} is not a regular file")


@contextmanager
def staged(target: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Gives a path to write to. If the block succeeds, that file becomes `target`, after any written beside it."""
    inputs = list(inputs)
    refuse_overwriting(target, inputs)
    try:
        # Hidden, so that a server that follows this folder does not see it.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".trunkline-") as folder:
            draft = Path(folder, target.name)
            yield draft
            written = [*(path for path in draft.parent.iterdir() if path != draft), draft]
            for path in written:
                refuse_overwriting(target.with_name(path.name), inputs)
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            for path in written:
                path.replace(target.with_name(path.name))
    except OSError as error:
        raise Fail(f"cannot write {target}: {error.strerror}") from None
