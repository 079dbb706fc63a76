"""A candidate as a file of settings."""

from typing import Any

import yaml

from ...core.config.settings import DECODING_ROLES, Settings
from ..costs.hardware import GPUS_PER_HOST
from ..result import Candidate


def render_config(candidate: Candidate, given: Settings, model: str) -> str:
    """The user's own settings are in it too. It is for `up`, `up --ray` and the Helm chart."""
    tree: dict[str, Any] = {"model": model}
    tree |= given.router.model_dump(mode="json", exclude_unset=True)
    fleets = {fleet.role: fleet for fleet in candidate.fleets}
    for role in DECODING_ROLES:
        section: dict[str, Any] = {"num_instances": 0}
        if fleet := fleets.get(role):
            section["num_instances"] = fleet.num_workers
            section |= given.fleets[role].model_dump(include={"router"}, exclude_unset=True)
            own = fleet.settings.model_dump(mode="json", exclude_unset=True, exclude={"model"})
            section |= {key: value for key, value in own.items() if key not in tree}
            if fleet.costs.num_threads:
                section["device"] = "cpu"
            elif fleet.num_devices > GPUS_PER_HOST * fleet.num_workers:
                section.setdefault("ranks_per_host", GPUS_PER_HOST)
        tree[f"{role}_servers"] = section
    return yaml.safe_dump(tree, sort_keys=False)
