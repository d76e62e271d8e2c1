"""Real processes that start without importing Pax, since they are forks of one that has."""

import atexit
import multiprocessing
import os
import runpy
import signal
import sys
import threading

from paxml_exps.training.environment import collect_garbage_seldom

_CONTEXT = multiprocessing.get_context("forkserver")
# Not paxml.main, which defines its flags again when it is run. None of these starts JAX.
_CONTEXT.set_forkserver_preload(["paxml.train", "paxml_exps.params.c4", "tensorboard.summary._tf"])


def _run(arguments, log, cwd, environment):
    collect_garbage_seldom()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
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

    def __init__(self, arguments, log, cwd, env):
        log.touch()
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log, cwd, env))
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
