import socket

from splitserve.core.utils.network import available_port, listen

FIRST_EPHEMERAL_PORT = 32768  # Linux's default; other systems start higher


def test_chosen_ports_differ_and_are_none_that_an_outgoing_connection_gets():
    ports = {available_port("127.0.0.1") for _ in range(300)}
    assert len(ports) == 300
    assert max(ports) < FIRST_EPHEMERAL_PORT


def test_every_address_means_those_of_ipv4_on_a_kernel_with_no_ipv6(monkeypatch):
    monkeypatch.setattr(socket, "has_ipv6", False)
    monkeypatch.setattr(socket, "create_server", lambda address, family, **_: (address, family))
    assert listen("::", 1, "--port") == (("0.0.0.0", 1), socket.AF_INET)
