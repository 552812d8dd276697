"""What a model keeps from one `fit` or `evaluate` to the next."""

from dataclasses import dataclass, field

from tinynet._util.cache import PlanCache
from tinynet.inference.interface import Model
from tinynet.training.evaluation import EvaluationPlan
from tinynet.training.fit_plan import FitPlan
from tinynet.training.history import History
from tinynet.training.optimizers import Adam, Optimizer
from tinynet.training.plan_store import PlanStore
from tinynet.training.user_layers import UserLayerMonitor
from tinynet.training.weighting import StreamStats, WeightSummer


@dataclass(eq=False, repr=False)
class TrainingState:
    """A model's training progress and its cached training and evaluation plans."""

    history: History = field(default_factory=History)
    optimizer: Optimizer = field(default_factory=Adam)  # Used by fits that are given none.
    epochs: int = 0  # Begun on arrays, over all fits. With the seed, it determines the next epoch's shuffle.
    fit_plans: PlanStore[FitPlan] = field(default_factory=PlanStore)
    evaluation_plans: PlanCache[EvaluationPlan] = field(default_factory=PlanCache)
    weight_summers: PlanCache[WeightSummer] = field(default_factory=PlanCache)
    stream_stats: StreamStats = field(default_factory=StreamStats)  # Of the latest stream.
    checkpoint_stamps: dict[str, object] = field(default_factory=dict)  # By path, the files that this model wrote.
    user_layers: UserLayerMonitor = field(default_factory=UserLayerMonitor)

    def drop_stale_plans(self, model: Model) -> None:
        """Drop all plans if a user-defined layer now computes something else."""
        if self.user_layers.changed(model):
            model.forget_inferences()
            self.fit_plans = PlanStore()
            self.evaluation_plans = PlanCache()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"checkpoint_stamps": {}}  # A copy must not overwrite the original's checkpoints.
