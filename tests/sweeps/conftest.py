from tests.bench.conftest import folder  # noqa: F401
