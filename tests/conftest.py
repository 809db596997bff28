import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def strict_builds(tmp_path_factory):
    """Every test builds afresh, and any warning in generated C fails it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CC", f"{os.environ.get('CC', 'cc')} -Wall -Wextra -Werror")
        yield
