"""What a plan is asked for."""

from dataclasses import dataclass

from ..core.config.settings import Settings
from ..loadtest.load.limits import Slo
from ..loadtest.load.workload import Workload
from .costs.model import Costs


@dataclass(frozen=True)
class Problem:
    workload: Workload
    """It must fit the model's context. Its pattern of arrivals is stretched to each rate."""
    limits: Slo
    num_devices: int
    costs: Costs
    settings: Settings
