"""Where tinynet keeps the files that it can make or fetch again."""

from pathlib import Path


def user_cache_folder() -> Path:
    """tinynet's folder in the user's cache, such as ~/.cache/tinynet on Linux. It need not exist yet."""
    import platformdirs

    return platformdirs.user_cache_path("tinynet")
