"""Which of a node's cores or GPUs each worker gets."""

from collections.abc import Iterable, Sequence

from .sizes import Amount

# Positions, and how much of each: 1 unless it is shared.
Shares = tuple[tuple[int, Amount], ...]


class Devices:
    """What is left of each of a node's cores or GPUs, which are known by their positions."""

    def __init__(
        self, total: Amount, types: Sequence[str | None], booked: Iterable[Shares]
    ) -> None:
        self._left: dict[int, Amount] = dict.fromkeys(range(int(total)), 1)
        self._types = dict(enumerate(types))
        for shares in booked:
            self._use(shares)

    def holds(self, amount: Amount, of_type: str | None) -> int:
        return int(sum(self._left[position] for position in self._of(of_type)) // amount)

    def take(self, amount: Amount, of_type: str | None = None) -> Shares:
        """Whole devices are neighbours where they can be. A part goes where it fits best."""
        if not amount:
            return ()
        left, whole = self._left, int(amount)
        free = [position for position in self._of(of_type) if left[position] == 1]
        starts = range(len(free) - whole + 1) if whole else ()
        start = next((i for i in starts if free[i + whole - 1] - free[i] == whole - 1), 0)
        shares: dict[int, Amount] = dict.fromkeys(free[start : start + whole], 1)
        while rest := amount - sum(shares.values()):
            others = [position for position in self._of(of_type) if position not in shares]
            fitting = [position for position in others if left[position] >= rest]
            position = min(fitting, key=left.__getitem__) if fitting else others[0]
            shares[position] = min(rest, left[position])
        self._use(taken := tuple(sorted(shares.items())))
        return taken

    def _of(self, of_type: str | None) -> list[int]:
        if of_type is None:
            return list(self._left)
        return [position for position in self._left if self._types.get(position) == of_type]

    def _use(self, shares: Shares) -> None:
        for position, share in shares:
            if left := self._left.get(position, share) - share:
                self._left[position] = left
            else:
                self._left.pop(position, None)
