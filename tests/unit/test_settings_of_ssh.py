"""What we rely on in asyncssh's private reader of ssh's settings, and how known hosts are read."""

import shutil

import asyncssh
import pytest

from dask_slurmpool.shell import openssh, ssh_config

KNOWN, OTHER = (asyncssh.generate_private_key("ssh-ed25519").convert_to_public() for _ in "12")


@pytest.fixture
def accepts(tmp_path, monkeypatch):
    (folder := tmp_path / ".ssh").mkdir()
    (folder / "known_hosts").write_bytes(b"old " + KNOWN.export_public_key())
    monkeypatch.setenv("HOME", str(tmp_path))

    def accepts(settings, host):
        (folder / "config").write_text(settings)
        return ssh_config.read(host).policy.validate_host_public_key(host, "", 22, OTHER)

    return accepts


def test_asyncssh_reads_strict_host_key_checking_for_us_host_by_host(accepts):
    settings = "Host node*\n  StrictHostKeyChecking no\nHost *\n  StrictHostKeyChecking yes\n"
    assert accepts(settings, "node-new")
    assert not accepts(settings, "login-new")


def test_a_match_final_that_chooses_no_key_costs_no_process(accepts, monkeypatch):
    monkeypatch.setattr(openssh, "settings_file", lambda *_: pytest.fail("ssh -G was run"))
    assert not accepts("Match final all\n  GSSAPIAuthentication yes\n", "new")


def test_a_match_final_that_sets_the_policy_applies(accepts):
    if not shutil.which("ssh"):
        pytest.skip("There is no ssh.")
    assert accepts("Match final all\n  StrictHostKeyChecking accept-new\n", "new")


def test_without_ssh_a_condition_that_asyncssh_lacks_is_named(accepts, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ValueError, match="line 1"):
        accepts("Match nonsense x\n", "new")


def test_no_setting_lets_a_changed_key_in(accepts):
    assert not accepts("StrictHostKeyChecking no\n", "old")
