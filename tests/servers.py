import http.server
import threading
from contextlib import contextmanager


@contextmanager
def serving(handler):
    """An HTTP server on loopback, for the length of the block. Yields its address."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
