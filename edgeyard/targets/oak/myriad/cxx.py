"""Just enough of the pre-C++11 libstdc++ ABI, on x86-64, to call OpenVINO 2021.4 from ctypes.

Its own bindings stop at Python 3.9. Nothing is ever freed: this runs in a short-lived process.
"""

import ctypes
import os
from collections.abc import Iterator, Mapping

POINTER = 8
# std::map keeps its tree's header after the comparator, and its size after the header. A node's
# key follows its colour and three links.
_MAP_HEADER, _MAP_LEFTMOST, _MAP_RIGHTMOST, _MAP_SIZE, _NODE_KEY = 8, 24, 32, 40, 32

_allocations: list[object] = []


class Library:
    """A shared library whose functions are called by their mangled names."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    def call(self, symbol: str, *arguments: int) -> int:
        """Call a function whose arguments and result are each one machine word."""
        function = self._library[symbol]
        function.restype = ctypes.c_size_t
        return function(*map(ctypes.c_void_p, arguments))

    def make(self, symbol: str, *arguments: int) -> int:
        """Call a constructor, or a function that returns an object. Both take its address first."""
        place = allocate()
        self.call(symbol, place, *arguments)
        return place


def _standard() -> Library:
    return Library("libstdc++.so.6")


def allocate(contents: bytes = b"", size: int = 256) -> int:
    """The address of new memory that starts with `contents`."""
    buffer = ctypes.create_string_buffer(contents, max(size, len(contents) + 1))
    _allocations.append(buffer)
    return ctypes.addressof(buffer)


def word(address: int) -> ctypes.c_size_t:
    """The machine word at that address."""
    return ctypes.c_size_t.from_address(address)


def string(text: str | os.PathLike[str], place: int | None = None) -> int:
    """A std::string, constructed at `place` or in new memory."""
    place = place or allocate()
    _standard().call("_ZNSsC1EPKcRKSaIcE", place, allocate(os.fsencode(text)), allocate())
    return place


def string_map(entries: Mapping[str, str]) -> int:
    """A std::map<std::string, std::string>."""
    place = allocate()
    parent = header = place + _MAP_HEADER
    word(place + _MAP_LEFTMOST).value = word(place + _MAP_RIGHTMOST).value = header
    word(place + _MAP_SIZE).value = len(entries)
    for key in sorted(entries):  # so that each node goes to the right of the last
        node = allocate()
        string(key, node + _NODE_KEY)
        string(entries[key], node + _NODE_KEY + POINTER)
        insert = "_ZSt29_Rb_tree_insert_and_rebalancebPSt18_Rb_tree_node_baseS0_RS_"
        _standard().call(insert, int(parent == header), node, parent, header)
        parent = node
    return place


def pointer_map_items(place: int) -> Iterator[tuple[str, int]]:
    """The entries of a std::map<std::string, std::shared_ptr<T>>."""
    node = word(place + _MAP_LEFTMOST).value
    while node != place + _MAP_HEADER:
        key = os.fsdecode(ctypes.string_at(word(node + _NODE_KEY).value))
        yield key, word(node + _NODE_KEY + POINTER).value
        node = _standard().call("_ZSt18_Rb_tree_incrementPSt18_Rb_tree_node_base", node)
