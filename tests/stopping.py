import pytest

import train
from nanokimi.errors import Interrupted


def stopped_and_resumed(cfg, after):
    """Train as if Ctrl-C came during the step `after`, then resume. Returns the last metrics."""
    record = train.Run.record

    def stop(run, step, *rest):
        run.stop_asked = step == after
        record(run, step, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match="saved step"):
        patch.setattr(train.Run, "record", stop)
        train.train(cfg)
    return train.train(cfg.replace(init_from="resume"))
