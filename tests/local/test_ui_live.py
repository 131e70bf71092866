import contextlib
import os
import pty
import re
import sys

import ipywidgets
from support import eventually, running

SMALL = {"cores": 1, "memory": "512MiB"}


def press(row, label, **numbers):
    controls = {control.description: control for control in row.children}
    for name, number in numbers.items():
        controls[name].value = number
    controls[label].click()


def words(widget):
    return "".join(part.value for part in widget.children if isinstance(part, ipywidgets.HTML))


def test_the_widget_scales_and_adapts_each_kind_and_follows_the_pool(make):
    cluster, _ = make(site="local", kinds={"first": SMALL})
    widget = cluster._widget()
    controls = widget.children[1]
    cluster.add_kind("second", SMALL)
    eventually(lambda: len(controls.children) == 2)
    first, second = controls.children

    press(second, "Scale", Workers=1)
    eventually(lambda: running(cluster, "second") and "<td>1 second</td>" in words(widget))
    press(first, "Adapt", Minimum=3, Maximum=2)
    assert "minimum of workers, 3, is above its maximum, 2" in words(widget)
    press(first, "Adapt", Minimum=0, Maximum=2)
    assert "above its maximum" not in words(widget)
    eventually(lambda: "adapt 0 to 2" in words(widget))
    assert not cluster.ledger.kinds["second"].adaptive

    cluster.close()
    assert "(closed)" in words(widget)
    assert "1 second" not in words(widget)
    assert controls.children == ()


def test_a_wait_shows_progress_in_a_terminal(make, monkeypatch, capsys):
    cluster, _ = make(site="local")
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with os.fdopen(terminal, "w") as stream, contextlib.redirect_stderr(stream):
        cluster.scale(1)
        cluster.wait_for_workers(1)
        assert sys.stderr is stream
        stream.write("end\n")
        stream.flush()
        shown = b""
        while b"end" not in shown:
            shown += os.read(screen, 65536)
    os.close(screen)
    stages = re.findall(r"(\d) of 1 worker running, (\d) starting", shown.decode())
    assert ("0", "1") in stages
    assert stages[-1] == ("1", "0")
    assert capsys.readouterr().out == ""


def test_a_wait_is_quiet_with_no_terminal(make, capsys):
    cluster, _ = make(site="local", n_workers=1)
    cluster.wait_for_workers(1)
    assert capsys.readouterr() == ("", "")
