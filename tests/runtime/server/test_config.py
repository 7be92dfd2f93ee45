import pytest

from latechunk import LatechunkError
from latechunk.server.config import ServerConfig


@pytest.mark.parametrize("name", ["queue_seconds", "threads", "token_budget"])
@pytest.mark.parametrize("text", ["nan", "inf", "0", "-1"])
def test_config_rejects_nonpositive_or_nonfinite_value(name, text, monkeypatch):
    monkeypatch.setenv(f"LATECHUNK_{name.upper()}", text)
    with pytest.raises(LatechunkError, match=f"{name} cannot be '{text}'"):
        ServerConfig.from_parameters({})


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [("max_restarts", "-1", "-1 is negative"), ("queries_only", "yes", "expected true or false")],
)
def test_config_error_names_reason(name, text, reason):
    with pytest.raises(LatechunkError, match=f"{name} cannot be '{text}': {reason}"):
        ServerConfig.from_parameters({name: text})
