"""All the checks of one seed."""

import collections
import traceback

from tests.helpers.combinations import shipping, training
from tests.helpers.combinations.comparing import Refused
from tests.helpers.combinations.recipes import Recipe

CHAIN_LENGTH = 3  # conversions, of which each takes the result of the one before


class Findings:
    def __init__(self):
        self.faults, self.passed, self.refused = [], collections.Counter(), collections.Counter()

    def attempt(self, label, check, *arguments):
        """Return the check's result, or None if it is refused or fails."""
        try:
            result = check(*arguments)
        except Refused as refusal:
            self.refused[str(refusal)] += 1
        except Exception:
            self.faults.append(f"{label}: {check.__name__}\n{traceback.format_exc()}")
        else:
            self.passed[check.__name__] += 1
            return result
        return None


def check_seed(seed, backend, folder, findings, comm=None):
    """With `comm`, the ranks train together in one folder, and the model is not shipped."""
    recipe = Recipe(seed, backend)
    if not (run := findings.attempt(recipe, training.Run, recipe, folder, comm)):
        return
    checks = [training.follows_numpy, training.frozen_parts_stay, training.ends_with_the_right_weights]
    for check in [*checks, training.resumes, training.ranks_agree if comm else training.steps_of_your_own]:
        findings.attempt(recipe, check, run)
    if not comm:
        _ship(recipe, run.net, folder, findings)
    findings.attempt(recipe, training.a_pickle_carries_on, run)


def _ship(recipe, net, folder, findings):
    rng, label = recipe.random("shipping"), str(recipe)
    for convert in rng.sample(shipping.CONVERSIONS, rng.randint(0, CHAIN_LENGTH)):
        if converted := findings.attempt(label, convert, net, recipe.x, folder, rng):
            net, label = converted, f"{label}, {convert.__name__}"
    for use in shipping.USES:
        findings.attempt(label, use, net, recipe.x, folder, rng)
