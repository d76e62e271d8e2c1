import collections
import threading

from paxml_exps.training.tracking.recorder import Recorder
from paxml_exps.training.tracking.trackers import RunState, Tracker


def test_of_two_threads_that_end_a_run_neither_leaves_before_the_record_is_written():
    writing, second_has_left, written = threading.Event(), threading.Event(), []

    class Slow(Tracker):
        def finish(self, state, step):
            writing.set()
            second_has_left.wait(0.3)
            written.append(state)

    recorder = Recorder(collections.deque())
    recorder.start([Slow()], 0, 10)
    watchdog = threading.Thread(target=recorder.finish, args=[RunState.PREEMPTED])
    watchdog.start()
    writing.wait()
    recorder.finish(RunState.FAILED)
    on_leaving = list(written)
    second_has_left.set()
    watchdog.join()
    assert on_leaving == written == [RunState.PREEMPTED]
