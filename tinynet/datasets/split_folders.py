"""Finding the training folder that a test or validation folder belongs to."""

import re
from collections.abc import Iterator
from pathlib import Path

_TRAINING = r"train(?:ing)?"
_HELD_OUT = r"test(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|dev|h[eo]ld[-_ ]?out"
_MAX_SPLIT_DEPTH = 3  # how many levels above the classes the split's name may stand, as in test/images/cat


def _word_pattern(words: str) -> re.Pattern[str]:
    """Any of `words` as part of a name, as in seg_test, val2017, TestData or testset, but not in latest."""
    return re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{words})(?=sets?|data|[^a-z]|$)")


def _subfolders(parent: Path) -> list[Path]:
    try:
        return sorted(path for path in parent.iterdir() if not path.name.startswith(".") and path.is_dir())
    except (PermissionError, FileNotFoundError):  # The user may have access to one folder only.
        return []


def _training_counterparts(folder: Path, levels: int) -> Iterator[Path]:
    """Folders whose path differs only in saying "train" where this one says "test" or the like."""
    if not levels or folder == folder.parent:
        return
    # Names are compared with the split's word blanked out: seg_test and seg_train both become seg_*.
    pattern = _word_pattern(_HELD_OUT).sub("*", folder.name).lower()
    parents = list(_training_counterparts(folder.parent, levels - 1))
    if pattern == folder.name.lower():  # This name has no such word, so a folder above must have it.
        yield from (parent / folder.name for parent in parents if (parent / folder.name).is_dir())
        return
    for parent in (folder.parent, *parents):
        yield from (
            path for path in _subfolders(parent) if _word_pattern(_TRAINING).sub("*", path.name).lower() == pattern
        )


def training_folders(folder: Path) -> list[Path]:
    """The folders that, by their names and places, may hold the training set of `folder`, an absolute path."""
    if _word_pattern(_TRAINING).search(folder.name):
        return []
    if counterparts := list(_training_counterparts(folder, _MAX_SPLIT_DEPTH)):
        return counterparts
    # Failing that, take a sibling named just "train" or, beside a plain "test", all that are not held out themselves.
    siblings = [path for path in _subfolders(folder.parent) if path != folder]
    held_out = re.fullmatch(_HELD_OUT, folder.name, re.IGNORECASE)
    named = [path for path in siblings if re.fullmatch(_TRAINING, path.name, re.IGNORECASE)]
    return named or [path for path in siblings if held_out and not _word_pattern(_HELD_OUT).search(path.name)]
