"""A local page in headless Chromium, driven through the DevTools protocol over a pair of pipes."""

import itertools
import json
import subprocess
from contextlib import contextmanager

_LONGEST_SECONDS = 90
_FLAGS = [
    "--headless",
    "--no-sandbox",  # CI runs as root
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",  # The page must work with no network.
    "--remote-debugging-pipe",
]


class Page:
    """One tab. The messages are JSON, each followed by a zero byte."""

    def __init__(self, process, url):
        self._process, self._numbers, self._session = process, itertools.count(1), {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        self._call("Page.navigate", url=url)
        while self.evaluate("location.href + document.readyState") != url + "complete":
            pass

    def _call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            data = bytearray()
            while (byte := self._process.stdout.read(1)) != b"\0":
                assert byte, "Chromium has ended"
                data += byte
            if (reply := json.loads(data)).get("id") == number:
                assert "error" not in reply, reply
                return reply["result"]

    def evaluate(self, expression):
        """The value of JavaScript, once it is settled."""
        reply = self._call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def drag(self, element, *points):
        """Drag the mouse through points, which are given as shares of an element's width and height."""
        box = self.evaluate(f"document.getElementById('{element}').getBoundingClientRect().toJSON()")
        events = [("mousePressed", points[0]), *(("mouseMoved", p) for p in points[1:]), ("mouseReleased", points[-1])]
        for kind, (x, y) in events:
            position = {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}
            self._call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **position)


@contextmanager
def opened(path, profile_folder):
    """Open a file in a new browser."""
    # Chromium expects its pipes as descriptors 3 and 4.
    script = f'exec timeout {_LONGEST_SECONDS} chromium "$@" 3<&0 4>&1 </dev/null >&2'
    command = ["sh", "-c", script, "sh", *_FLAGS, f"--user-data-dir={profile_folder}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Page(process, path.as_uri())
        finally:
            process.terminate()
