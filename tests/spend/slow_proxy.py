"""A loopback proxy that stands for a slow network in front of a server."""

import contextlib
import socket
import threading
import time


class SlowProxy:
    """Delays each request by `delay` seconds, and holds all of them while `is_open` is clear."""

    def __init__(self, server_port, delay=0.0):
        self.delay, self.requests, self.is_open = delay, 0, threading.Event()
        self.is_open.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, args=[server_port], daemon=True).start()

    def client(self):
        import redis

        return redis.Redis(host="127.0.0.1", port=self.port)

    def _accept(self, server_port):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(client := self._listener.accept()[0])
                self._sockets.append(server := socket.create_connection(("127.0.0.1", server_port)))
                threading.Thread(target=self._pass_on, args=[client, server, True], daemon=True).start()
                threading.Thread(target=self._pass_on, args=[server, client, False], daemon=True).start()

    def _pass_on(self, source, target, is_request):
        with contextlib.suppress(OSError):
            while data := source.recv(2**20):
                if is_request:
                    self.requests += 1
                    self.is_open.wait()
                    time.sleep(self.delay)
                target.sendall(data)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.is_open.set()
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
