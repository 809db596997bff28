"""The values that a shell may offer for an option. Finding them loads none of the compiler."""

from collections.abc import Callable


def one_of(*words: str) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        return [word for word in words if word.startswith(incomplete)]

    return complete


def targets(incomplete: str) -> list[str]:
    from tensorkiln.codegen.targets import TARGETS

    return one_of("native", *TARGETS)(incomplete)
