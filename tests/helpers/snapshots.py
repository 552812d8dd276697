"""Comparing text with a stored copy. `pytest --update-snapshots` rewrites the copies; review them with `git diff`.

A test asks for the `snapshot` fixture and calls `snapshot("name", text)`. The copy is `snapshots/name.txt`, in the
folder of the test's file.
"""

import difflib
from dataclasses import dataclass
from pathlib import Path

_HOW_TO_UPDATE = "If the change is intended, run this test with --update-snapshots and commit the result."


@dataclass(frozen=True)
class Snapshots:
    """The snapshots in one folder. With `update`, a call stores its text instead of comparing it."""

    folder: Path
    update: bool = False

    def __call__(self, name, text):
        __tracebackhide__ = True
        path, text = self.folder / f"{name}.txt", text.rstrip("\n") + "\n"
        if self.update:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
            return
        if not path.exists():
            raise AssertionError(f"There is no snapshot {path}. {_HOW_TO_UPDATE}")
        stored = path.read_text(encoding="utf-8")
        if text != stored:
            changes = difflib.unified_diff(stored.splitlines(True), text.splitlines(True), "stored", "now", n=1)
            raise AssertionError(f"The text differs from the snapshot {path}. {_HOW_TO_UPDATE}\n{''.join(changes)}")
