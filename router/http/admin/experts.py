"""`/admin/expert_distribution`."""

from typing import Literal

from splitserve.v1.admin_pb2 import ExpertDistributionRequest, WorkerOutcome

from ...frontend.router import Router
from ..common.parsing import Json
from .common import WorkersBody, admin_route, describe_outcomes


class ExpertsBody(WorkersBody):
    action: Literal["start", "stop", "dump"] | None = None


async def _record(router: Router, request_id: int, body: ExpertsBody) -> Json:
    action = f"EXPERT_RECORDING_{(body.action or 'dump').upper()}"
    request = ExpertDistributionRequest(worker=body.worker, action=action)
    return describe_outcomes((await router.admin.ExpertDistribution(request)).workers, _loads)


def _loads(outcome: WorkerOutcome) -> Json:
    return {
        "layers": [{"layer": x.layer, "num_tokens": x.num_tokens[:]} for x in outcome.expert_loads]
    }


EXPERT_ROUTES = {"/admin/expert_distribution": admin_route(ExpertsBody, _record)}
