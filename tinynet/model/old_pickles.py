"""The error for a pickle that tinynet 0.1.0 wrote, whose classes are in modules that no longer exist."""

import sys

# Every such pickle of a model, a built layer or an optimizer names one of these before any other missing module.
# In a checkout, a leftover `__pycache__` can keep `tinynet.graph` itself importable.
_REMOVED_MODULES = {"tinynet.models", "tinynet.graph", "tinynet.graph.tensor", "tinynet.graph.variable"}


class _RemovedModuleFinder:
    """Python asks it last, and so only for modules that no other finder has found."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in _REMOVED_MODULES:
            raise ModuleNotFoundError(
                f"No module named {name!r}. If you are loading a pickle that tinynet 0.1.0 wrote, convert it once with "
                "`python tools/migrate_pickle.py OLD NEW`, which is in tinynet's source distribution and repository",
                name=name,
            )


def explain_removed_modules() -> None:
    """Make the failed import in such a pickle name the migration."""
    sys.meta_path.append(_RemovedModuleFinder)
