import pytest

from clawloop.llm.connection import _proxy_for


@pytest.mark.parametrize(
    ("variables", "address", "proxy"),
    [
        ({"https_proxy": "http://gate.test:1"}, "https://model.test/v1", "http://gate.test:1"),
        ({"all_proxy": "gate.test:1"}, "https://model.test/v1", "http://gate.test:1"),
        ({"all_proxy": "socks5://gate.test:1"}, "https://model.test/v1", None),
        ({"https_proxy": "http://gate.test:1", "no_proxy": "model.test"}, "https://model.test/v1", None),
        ({"http_proxy": "http://gate.test:1"}, "http://127.0.0.1:8000/v1", None),
    ],
)
def test_the_environment_chooses_the_http_proxy(monkeypatch, variables, address, proxy):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.setenv(name, variables.get(name, ""))
    assert _proxy_for(address) == proxy
