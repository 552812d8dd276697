"""scikit-learn estimators for tables. docs/tables.md is their manual.

`estimators` is the interface, `columns` and `features` turn a raw table into a matrix, `sampling` orders its rows,
`recipe` chooses the settings that the user leaves open, and `networks` runs on plans that all estimators share.
"""

from tinynet._util.extras import require

require("sklearn", "sklearn")

from tinynet.sklearn.estimators import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]
