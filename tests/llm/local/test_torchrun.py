"""What is settled before torch is imported."""

import pytest

from clawloop.llm.local.torchrun import stay_on_loopback


@pytest.mark.parametrize(
    ("here", "chosen", "interface"),
    [("2", {}, "lo"), ("1", {}, None), ("2", {"GLOO_SOCKET_IFNAME": "ib0"}, "ib0")],
)
def test_processes_on_one_machine_talk_over_loopback(monkeypatch, here, chosen, interface):
    variables = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": here} | chosen
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", variables)
        patch.setattr("sys.platform", "linux")
        stay_on_loopback()
    assert variables.get("GLOO_SOCKET_IFNAME") == interface
