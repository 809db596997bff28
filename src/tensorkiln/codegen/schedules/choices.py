"""Which plan each contraction gets, and the tuning record that keeps measured choices."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln.errors import ModelError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Choices:
    """A problem gets its recorded plan if that applies, else the cost model's number `rank`."""

    recorded: Mapping[str, str] = field(default_factory=dict)
    rank: int = 0

    def pick(self, problem: str, plans: Sequence[str]) -> str:
        plan = self.recorded.get(problem, "")
        return plan if plan in plans else plans[min(self.rank, len(plans) - 1)]

    def record(self, target: str) -> str:
        plans = dict(sorted(self.recorded.items()))
        document = {"format_version": FORMAT_VERSION, "target": target, "plans": plans}
        return json.dumps(document, indent=2) + "\n"

    @classmethod
    def read(cls, path: str | os.PathLike[str], target: str) -> Choices:
        try:
            document = json.loads(Path(path).read_text(encoding="utf-8-sig"))
            if document["format_version"] > FORMAT_VERSION:
                raise ModelError(f"{path} was written by a newer Tensorkiln", "Upgrade to read it.")
            if document["target"] != target:
                raise ModelError(f"{path} is for {document['target']}, not {target}", "Tune again.")
            return cls({problem: str(plan) for problem, plan in document["plans"].items()})
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}") from None
        except json.JSONDecodeError as error:
            raise ModelError(
                f"{path} is not a tuning record: {error}", "--tune writes one."
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ModelError(f"{path} is not a tuning record", "--tune writes one.") from None
