"""A virtual clock."""

import asyncio
import selectors


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    def __init__(self):
        self.now = 1000.0
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def time(self):
        return self.now

    def _jump(self, timeout):
        self.now += timeout
        return []


def now():
    return asyncio.get_running_loop().time()


def later(seconds, action, *arguments):
    asyncio.get_running_loop().call_later(seconds, action, *arguments)
