"""The routes that load and unload adapters, as in vLLM."""

from splitserve.v1.admin_pb2 import LoadLoraAdapterRequest, UnloadLoraAdapterRequest

from ...frontend.router import Router
from ..common.parsing import ClosedPart, Json
from .common import admin_route, describe_outcomes


class UnloadBody(ClosedPart):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str


async def _load(router: Router, request_id: int, body: LoadBody) -> Json:
    request = LoadLoraAdapterRequest(lora_name=body.lora_name, lora_path=body.lora_path)
    return describe_outcomes((await router.admin.adapters.LoadLoraAdapter(request)).workers)


async def _unload(router: Router, request_id: int, body: UnloadBody) -> Json:
    request = UnloadLoraAdapterRequest(lora_name=body.lora_name)
    return describe_outcomes((await router.admin.adapters.UnloadLoraAdapter(request)).workers)


ADAPTER_ROUTES = {
    "/admin/load_lora_adapter": admin_route(LoadBody, _load),
    "/admin/unload_lora_adapter": admin_route(UnloadBody, _unload),
}
