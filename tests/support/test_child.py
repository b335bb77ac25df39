import os
import signal
import sys
import time

import pytest

from ggmlc.support.child import Child, ChildError


def child_of(make):
    return Child("The child", make, next_step="Try again.")


@pytest.mark.skipif(sys.platform == "win32", reason="there os.kill ends a process outright")
def test_a_child_outlives_ctrl_c():
    with child_of(os.getpid) as child:
        pid = child.call(int)
        os.kill(pid, signal.SIGINT)
        assert child.call(int) == pid


def test_an_interrupted_call_leaves_no_reply_for_the_next(monkeypatch):
    def interrupt(stream):
        raise KeyboardInterrupt

    with child_of(float) as child:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("pickle.load", interrupt)
            child.call(time.sleep)
        with pytest.raises(ChildError, match=r"was interrupted\. Load the model again"):
            child.call(repr)
