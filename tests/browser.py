"""Starting Chromium with no window, and without its calls home."""

import os

_FLAGS = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-sync
    --disable-background-networking --disable-component-update
"""


def chromium(user_data):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    return ["chromium", *_FLAGS.split(), *as_root, f"--user-data-dir={user_data}"]
