"""A command that runs in a process of its own."""

import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager

from tests.servers import Server, eventually


class Job(Server):
    def __init__(self, folder, *arguments, env=None, prefix=()):
        command = [*prefix, sys.executable, "-X", "faulthandler", "-m", "hybridpca", *arguments]
        super().__init__(command, folder / f"job-{uuid.uuid4().hex[:8]}.log", env)

    @property
    def said(self):
        return self.log.read_text()

    def says(self, words, times=1):
        def heard():
            running = self.process.poll() is None
            assert running or self.said.count(words) >= times, self.said[-3000:]
            return self.said.count(words) >= times

        eventually(heard, what=f"{words!r} in {self.log}")

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.ended(60)

    def ended(self, seconds):
        """The exit status. A job that hangs is made to say where."""
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.send_signal(signal.SIGABRT)
            self.process.wait()
            raise AssertionError(f"The job has not ended in {seconds} s:\n{self.said[-20_000:]}") from None

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
