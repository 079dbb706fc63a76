import json
import subprocess
import sys

import ip_families
import pytest


@pytest.mark.platform("ipv6")
@pytest.mark.requires("namespaces")
def test_a_router_on_every_address_answers_on_each_family_that_the_host_has():
    output = subprocess.check_output([sys.executable, ip_families.__file__], text=True)
    assert json.loads(output.splitlines()[-1]) == [["127.0.0.1", "[::1]"], ["127.0.0.1"]]
