"""What can be watched while a run goes: loss.png, and TensorBoard's event files.

Both are made from metrics.jsonl, off the clock. Neither is worth a run, so a failure to write
them gets a note.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from nanokimi.notes import note
from nanokimi.run import folder, report
from nanokimi.run.metrics import Metrics, is_final, numbers_in, read_metrics

SHORTEST_WAIT = 3  # seconds between two drawings
DRAWING_FRACTION = 0.05  # the most of a run's time that goes into them

is_watched = ContextVar("is_watched", default=True)


@contextmanager
def unwatched() -> Iterator[None]:
    """For runs that nobody will look at, such as a comparison's."""
    token = is_watched.set(False)
    try:
        yield
    finally:
        is_watched.reset(token)


class Watch:
    def __init__(self, run: Path, tensorboard: bool) -> None:
        self.run = run
        self.draws = is_watched.get()
        self.is_drawn = True  # whether loss.png has the latest line
        self.next_drawing = time.monotonic() + SHORTEST_WAIT
        self.tensorboard = tensorboard and is_watched.get()
        self.events: Path | None = None

    def update(self, line: Metrics) -> None:
        """Call it once the line is in metrics.jsonl."""
        self.is_drawn = False
        if self.tensorboard:
            self.log_events(line)
        if time.monotonic() >= self.next_drawing and not is_final(line):  # finish() draws that
            self.draw()

    def finish(self) -> None:
        if self.tensorboard and not self.events:  # a finished run was started again
            self.log_events({})
        self.draw()

    def draw(self) -> None:
        started = time.monotonic()
        self.is_drawn = True
        try:
            if self.draws:
                report.plot_loss(read_metrics(self.run), self.run / "loss.png")
        except Exception as error:  # a user's metric can hold anything
            note(f"could not write {self.run / 'loss.png'}: {error}")
            self.draws = isinstance(error, OSError)  # a viewer may only have held the file
        seconds = time.monotonic() - started
        self.next_drawing = started + max(SHORTEST_WAIT, seconds / DRAWING_FRACTION)

    def log_events(self, line: Metrics) -> None:
        try:
            if self.events:
                write_events(self.events, [line])
            else:  # resuming can repeat steps, so each start writes the whole history anew
                folder.delete_events(self.run)
                self.events = self.run / folder.EVENTS.replace("*", str(time.time()))
                write_events(self.events, read_metrics(self.run))
        except OSError as error:
            note(f"could not write TensorBoard's events: {error}")
            self.tensorboard = False

    def close(self) -> None:
        if not self.is_drawn:  # the run was stopped, or has diverged
            self.draw()


def write_events(path: Path, lines: list[Metrics]) -> None:
    """TensorBoard's own writer has a thread, and on a full disk that dies with a traceback."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # needs the extra
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = []
    if not path.exists():  # a TensorBoard that is open must forget what the deleted files held
        events.append(Event(file_version="brain.Event:2"))
        events.append(Event(session_log=SessionLog(status=SessionLog.START)))
    for line in lines:
        event = Event(step=line["step"])
        for tag, number in numbers_in(line).items():
            if tag != "/step":
                event.summary.value.add(tag=tag.removeprefix("/"), simple_value=number)
        events.append(event)
    with path.open("ab") as file:
        for event in events:
            event.wall_time = time.time()
            RecordWriter(file).write(event.SerializeToString())
