"""Real processes that start without importing Pax, since they are forks of one that has."""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import sys
import threading

from paxml_exps.training.environment import collect_garbage_seldom, with_roomy_stack

CONTEXT = multiprocessing.get_context("forkserver")
# Not paxml.main, which defines its flags again when it is run. None of these starts JAX.
_PRELOADED = ["paxml_exps.params.c4", "paxml_exps.params.lm_cloud", "paxml_exps.cli.run"]
CONTEXT.set_forkserver_preload(["paxml.train", "tensorboard.summary._tf", *_PRELOADED])
# A process has one server, so `compile` and `smoke --all` use this one too.
CONTEXT.set_forkserver_preload = lambda _: None


def _without_autotuner(dataset):
    """Freeing an iterator waits for that thread, which may miss the call and sleep for a minute."""
    options = sys.modules["tensorflow"].data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def hasten():
    """Spares this process the work that no test looks at. Call it after the imports."""
    collect_garbage_seldom()
    gc.freeze()
    if history := sys.modules.get("fiddle._src.history"):
        history.set_tracking(enabled=False)  # of the line that set each field of a config
    if tf := sys.modules.get("tensorflow"):
        tf.data.Dataset._apply_debug_options = _without_autotuner  # each new iterator calls it


@with_roomy_stack
def _run(arguments, outputs, cwd, environment):
    hasten()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate(outputs, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if arguments[0] == "-m":
            sys.argv, sys.path[:0] = arguments[1:], [os.getcwd()]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    finally:  # as an interpreter of its own would
        threading._shutdown()
        atexit._run_exitfuncs()


class Fork:
    """Python with these arguments, and as much of Popen as the tests use."""

    def __init__(self, arguments, log, cwd, env, errors=None):
        """`log` gets stdout, and stderr too unless that goes to `errors`."""
        outputs = log, errors or log
        for file in outputs:
            file.touch()
        self._process = CONTEXT.Process(target=_run, args=(arguments, outputs, cwd, env))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
