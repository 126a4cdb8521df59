"""What is shown of the work between steps, in a log and on a terminal."""

import io
import re

from shardrun.trainer.reporting import console
from shardrun.trainer.reporting.console import ProgressDisplay
from shardrun.trainer.run.progress import activity, counted, watching
from support.runs import wait_for


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_log_names_quick_work_once_and_counts_slow_work(monkeypatch):
    log = io.StringIO()
    with watching(ProgressDisplay(log).activity):
        for _ in range(3):
            with activity("Saving"), activity("Quick part"):
                pass
        assert log.getvalue() == "Saving\n"
        monkeypatch.setattr(console, "_SLOW_SECONDS", 0)
        monkeypatch.setattr(console, "_PLAIN_LINE_SECONDS", 0)
        with activity("Saving"):
            for at in counted(range(2), 2, "tensors"):
                wait_for(lambda: f"Saving: {at} of 2 tensors" in log.getvalue(), 5)  # noqa: B023


def test_a_terminal_shows_the_work_and_then_the_step_again(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = Terminal()
    display = ProgressDisplay(screen)
    with watching(display.activity, ticking=False):
        display.step({"step": 1, "tokens": 9, "seconds": 1, "loss": 2, "peak_memory": 1}, 5)
        with activity("Reading [red]"):
            pass
    assert re.search(r"step 1/5.*Reading \[red\].*step 1/5", screen.getvalue(), re.S)
