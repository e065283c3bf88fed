"""Where everything that was read went: read = kept + held out + dropped."""

from pydantic import BaseModel

from lmkiln.config.units import format_bytes


class Tally(BaseModel):
    """Counts what was read, by where it went."""

    read: int = 0
    kept: int = 0
    held_out: int = 0
    dropped: dict[str, int] = {}

    def drop(self, reason: str, count: int) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + count

    def add(self, other: "Tally") -> None:
        self.read += other.read
        self.kept += other.kept
        self.held_out += other.held_out
        for reason, count in other.dropped.items():
            self.drop(reason, count)


class Ledger(Tally):
    """Counts records, or for token files tokens.

    A long record that lends passages to validation counts as kept; `bytes`, of UTF-8 text, tells the parts apart.
    """

    unit: str = "records"
    bytes: Tally = Tally()
    kept_tokens: int = 0
    unknown_tokens: int = 0

    def add(self, other: Tally) -> None:
        assert isinstance(other, Ledger)
        super().add(other)
        self.unit = other.unit
        self.bytes.add(other.bytes)
        self.kept_tokens += other.kept_tokens
        self.unknown_tokens += other.unknown_tokens

    def describe(self) -> str:
        """Returns the balance as one line for the user."""

        def amount(count: int, size: int) -> str:
            return f"{count:,} ({format_bytes(size)})" if size else f"{count:,}"

        parts = [f"kept {amount(self.kept, self.bytes.kept)}"]
        if self.held_out or not self.bytes.held_out:
            parts.append(f"held out {amount(self.held_out, self.bytes.held_out)}")
        else:
            parts.append(f"held out passages of them ({format_bytes(self.bytes.held_out)})")
        reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in self.dropped.items())
        parts.append(f"dropped {sum(self.dropped.values()):,}" + (f" ({reasons})" if reasons else ""))
        return f"{self.unit} read {amount(self.read, self.bytes.read)} = {' + '.join(parts)}"
