"""A network that fails on request."""

import contextlib
import socket
import threading
import time


class Relay:
    """Forwards connections to a server.

    Attributes:
        lose_a_reply: Hang up in place of passing on the next reply.
        on_connect: Is called before each new connection is passed on.
        delay: Hold the next request or reply back for this many seconds.
        bytes_sent: All that has gone to the server.
    """

    def __init__(self, address):
        host, port = address.split(":")
        self.target = host, int(port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.lose_a_reply = False
        self.on_connect = lambda: None
        self.delay = self.bytes_sent = 0
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                self.on_connect()
                far = socket.create_connection(self.target)
                for ends in [(near, far, False), (far, near, True)]:
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink, is_reply):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                # Anything shorter is HTTP/2's own chatter.
                if is_reply and len(data) > 500 and self.lose_a_reply:
                    self.lose_a_reply = False
                    break
                if len(data) > 500 and self.delay:
                    delay, self.delay = self.delay, 0
                    time.sleep(delay)
                self.bytes_sent += 0 if is_reply else len(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
