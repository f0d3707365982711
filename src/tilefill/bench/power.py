"""Samples a command that prints watts."""

import math
import re
import statistics
import subprocess
import threading

from tilefill.errors import InvalidOption

_INTERVAL, _TIMEOUT = 0.25, 10
_NUMBER = re.compile(r"(?<![\w.,])-?\d+(\.\d+)?([eE][-+]?\d+)?(?![\d.,])")


class PowerMeter:
    def __init__(self, command: str) -> None:
        self._command = command
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._readings: list[float] = []
        self._error: InvalidOption | None = None
        self._read()  # a bad command is refused before anything is timed

    def start(self) -> None:
        self._stopping.clear()
        self._readings = []
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    def stop(self) -> float:
        """The mean watts since `start`."""
        self._stopping.set()
        if self._thread:
            self._thread.join()
        if self._error:
            raise self._error
        return statistics.mean(self._readings)

    def _sample(self) -> None:
        try:
            self._readings.append(self._read())
            while not self._stopping.wait(_INTERVAL):
                self._readings.append(self._read())
        except InvalidOption as error:
            self._error = error

    def _read(self) -> float:
        remedy = "give a command that prints one number of watts and exits"
        try:
            done = subprocess.run(
                self._command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=False
            )
        except subprocess.TimeoutExpired:
            raise InvalidOption(f"the power command ran for over {_TIMEOUT} s; {remedy}") from None
        output = done.stdout.decode(errors="replace").strip()
        numbers = [match[0] for match in _NUMBER.finditer(output)]
        if done.returncode or len(numbers) != 1 or math.isinf(float(numbers[0])):
            raise InvalidOption(f"the power command printed {output!r:.60} with status {done.returncode}; {remedy}")
        return abs(float(numbers[0]))  # batteries report discharge as negative
