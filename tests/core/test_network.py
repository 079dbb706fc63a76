from splitserve.core.network import available_port

FIRST_EPHEMERAL_PORT = 32768  # Linux's default; other systems start higher


def test_chosen_ports_differ_and_are_none_that_an_outgoing_connection_gets():
    ports = {available_port("127.0.0.1") for _ in range(300)}
    assert len(ports) == 300
    assert max(ports) < FIRST_EPHEMERAL_PORT
