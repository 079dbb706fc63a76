from splitserve.core.adapters.store import Catalog
from splitserve.v1.adapters_pb2 import AdapterEntry


def test_a_tenants_task_ids_push_out_only_its_own():
    catalog = Catalog()
    catalog.update(AdapterEntry(tenant="a", task_id=7, digest=b"own", version=1))
    for task_id in range(257):
        catalog.update(AdapterEntry(tenant="b", task_id=task_id, digest=b"x", version=2 + task_id))
    assert catalog.find(("a", 7)).digest == b"own"
    assert catalog.find(("b", 0)) is None and catalog.find(("b", 1))
