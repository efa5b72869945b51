"""Which server the developer's goals take, on imitations of fresh and half-prepared machines."""

import pytest

from tools import provision


@pytest.mark.parametrize(
    ("servers", "headers", "offered", "choice", "expected", "installs"),
    [
        ([], [], "17", None, "17", True),
        ([], [], "14", None, "conda 18", False),
        ([], [], None, None, "conda 18", False),
        (["14"], ["14"], "14", None, "conda 18", False),
        (["16"], [], "18", None, "16", True),
        (["15", "17"], ["15"], "17", None, "15", False),
        (["15", "17"], ["15"], "17", "17", "17", True),
        (["15"], ["15"], "15", "16", "conda 16", False),
    ],
)
def test_choice(monkeypatch, servers, headers, offered, choice, expected, installs):
    installed = []
    monkeypatch.setattr(provision, "has_debian_server", servers.__contains__)
    monkeypatch.setattr(provision, "has_debian_headers", headers.__contains__)
    monkeypatch.setattr(provision, "offered_version", lambda: offered)
    monkeypatch.setattr(provision, "install_packages", installed.extend)
    monkeypatch.setattr(provision, "conda_pg_config", lambda version: f"conda {version}")

    found = provision.find_pg_config(choice)
    assert found in (expected, provision.DEBIAN_SERVERS / expected / "bin" / "pg_config")
    assert (f"postgresql-server-dev-{expected}" in installed) == installs
