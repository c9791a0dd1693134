from contextlib import contextmanager

import pytest


@pytest.fixture
def file_size_limit():
    """A context in which the system refuses to let a file grow past some bytes, as `ulimit -f` or a full disk does."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit
