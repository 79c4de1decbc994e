from tests.device_fixtures import device  # noqa: F401
