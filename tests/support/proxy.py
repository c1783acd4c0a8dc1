"""A TCP proxy on loopback, which can move to another server, delay, stall or reset what it carries."""

import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress

from stream_rita.local.server import HOST

REQUESTS, REPLIES = "requests", "replies"  # The two directions.
BOTH = (REQUESTS, REPLIES)


class Proxy(socketserver.ThreadingTCPServer):
    """Sends each new connection to the loopback port `target`. Open connections stay where they are."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, target):
        super().__init__((HOST, 0), _Connection)
        self.target, self.port = target, self.server_address[1]
        self.delay_s = 0  # Added in each direction.
        self.stalled = ()  # These directions carry nothing. What was sent arrives later, as TCP resends it.
        self.connections = set()
        self.held = 0  # How many times a stall has held something back.
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        """Resets both ends of each open connection, and drops what is on its way. Returns their number."""
        connections = self.connections.copy()
        for connection in connections:
            connection.reset()
        return len(connections)

    def silence(self):
        """The open connections never carry anything again, as when a firewall forgets them. New ones work."""
        for connection in self.connections.copy():
            connection.is_silent = True

    def shutdown_request(self, request):
        request.close()  # The default would send a FIN before a reset.

    def __exit__(self, *exception):
        self.shutdown()
        self.reset()
        super().__exit__(*exception)


class _Connection(socketserver.BaseRequestHandler):
    is_silent = is_reset = False

    def handle(self):
        with suppress(OSError), socket.create_connection((HOST, self.server.target)) as server:
            self._ends = self.request, server
            for end in self._ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.server.connections.add(self)
            replies = threading.Thread(target=self._copy, args=(server, self.request, REPLIES), daemon=True)
            replies.start()
            self._copy(self.request, server, REQUESTS)
            replies.join()
            self.server.connections.remove(self)

    def reset(self):
        self.is_reset = True
        for end in self._ends:
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)  # Wakes the reading thread, and sends nothing.

    def _copy(self, source, destination, direction):
        with suppress(OSError):
            while (data := source.recv(1 << 20)) and self._wait_to_pass(direction):
                destination.sendall(data)
        if self._wait_to_pass(direction):
            with suppress(OSError):
                destination.shutdown(socket.SHUT_WR)

    def _wait_to_pass(self, direction):
        """Returns False if the connection was reset meanwhile."""

        def is_held():
            return (self.is_silent or direction in self.server.stalled) and not self.is_reset

        if self.server.delay_s:
            time.sleep(self.server.delay_s)
        self.server.held += is_held()
        while is_held():
            time.sleep(0.05)
        return not self.is_reset
