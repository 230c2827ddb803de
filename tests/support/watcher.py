"""Stop texts that never come, and that note how many tokens each output of an engine has brought."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class Watcher:
    path: Path

    def are_near(self, tokens, seen):
        with self.path.open("a") as file:
            print(len(tokens) - seen, file=file)
        return False

    def take(self):
        counts = list(map(int, self.path.read_text().split()))
        self.path.unlink()
        return counts
