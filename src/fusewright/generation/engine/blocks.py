"""Who holds which block of the cache, and which blocks hold the start of some earlier text."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fusewright.generation.contract import BLOCK

# So many of the latest blocks that follow one start are searched for a match of less than a block.
_MOST_COMPARED = 32


class Allocator:
    """Counts the holders of blocks, or of slots for states. It reuses before it takes anew, to touch less memory."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._holders: list[int] = []
        self._released: list[int] = []

    @property
    def free(self) -> int:
        return self._count - len(self._holders) + len(self._released)

    def take(self) -> int:
        assert self.free
        if not self._released:
            self._released.append(len(self._holders))
            self._holders.append(0)
        number = self._released.pop()
        self._holders[number] = 1
        return number

    def hold(self, numbers: Sequence[int]) -> None:
        for each in numbers:
            self._holders[each] += 1

    def release(self, numbers: Sequence[int]) -> None:
        for each in reversed(numbers):
            self._holders[each] -= 1
            if not self._holders[each]:
                self._released.append(each)

    def is_shared(self, number: int) -> bool:
        return self._holders[number] > 1


@dataclass(eq=False)
class _Node:
    """A block that holds `tokens`, which followed those of its ancestors."""

    parent: "_Node | None"
    tokens: tuple[Hashable, ...]
    block: int
    children: dict[tuple[Hashable, ...], "_Node"] = field(default_factory=dict)


def common_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


class Prefixes:
    """A trie of the texts that have been read. It is a holder of their blocks, so nobody writes to those."""

    def __init__(self, blocks: Allocator) -> None:
        self._blocks = blocks
        self._root = _Node(None, (), -1)
        # The least recently used comes first, and so each node before its parent.
        self._nodes = OrderedDict[_Node, None]()

    def remember(self, tokens: Sequence[Hashable], blocks: Sequence[int]) -> None:
        path = []
        parent = self._root
        for start, block in zip(range(0, len(tokens), BLOCK), blocks, strict=False):
            part = tuple(tokens[start : start + BLOCK])
            node = parent.children.get(part)
            if node is None:
                node = _Node(parent, part, block)
                parent.children[part] = node
                self._nodes[node] = None
                self._blocks.hold([block])
            path.append(node)
            parent = node
        for node in reversed(path):
            self._nodes.move_to_end(node)

    def longest_start(self, tokens: Sequence[Hashable]) -> tuple[int, list[int]]:
        """How many of these tokens have been read, and the blocks that hold them. The last may hold others too."""
        blocks: list[int] = []
        node = self._root
        length = 0
        while len(part := tuple(tokens[length : length + BLOCK])) == BLOCK and part in node.children:
            node = node.children[part]
            blocks.append(node.block)
            length += BLOCK
        latest = itertools.islice(reversed(node.children.values()), _MOST_COMPARED)
        more, block = max(((common_length(each.tokens, part), each.block) for each in latest), default=(0, -1))
        return (length + more, [*blocks, block]) if more else (length, blocks)

    def forget_one(self) -> bool:
        """Lets go of the block that was used longest ago. False if there is none."""
        if not self._nodes:
            return False
        node, _ = self._nodes.popitem(last=False)
        assert node.parent is not None
        del node.parent.children[node.tokens]
        self._blocks.release([node.block])
        return True
