"""The environment variables that configure the connection between ranks."""

import socket

import pytest

from trainer_cli import InputError
from trainer_cli.distributed.backends import TIMEOUT_VARIABLE, get_collective_timeout
from trainer_cli.distributed.network import INTERFACE_VARIABLE, select_gloo_interface


@pytest.fixture
def unresolvable_host(monkeypatch):
    """Set the environment of one of two machines, whose host name does not resolve."""

    def fail_to_resolve(*arguments):
        raise socket.gaierror("Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail_to_resolve)
    monkeypatch.delenv(INTERFACE_VARIABLE, raising=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as master:
        master.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(master.getsockname()[1]))
        yield


def test_unresolvable_host_name_selects_the_interface_that_routes_to_the_master(unresolvable_host):
    assert select_gloo_interface() == "lo"


@pytest.mark.parametrize(("name", "value"), [(INTERFACE_VARIABLE, "eth7"), ("LOCAL_WORLD_SIZE", "2")])
def test_explicit_interface_or_single_machine_keeps_gloo_settings(unresolvable_host, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert select_gloo_interface() is None


def test_collective_timeout_follows_environment(monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "7200")
    assert get_collective_timeout().total_seconds() == 7200


@pytest.mark.parametrize("value", ["0", "-5", "30m", ""])
def test_invalid_collective_timeout_is_an_error(monkeypatch, value):
    monkeypatch.setenv(TIMEOUT_VARIABLE, value)
    with pytest.raises(InputError, match=f"{TIMEOUT_VARIABLE}='{value}'"):
        get_collective_timeout()
