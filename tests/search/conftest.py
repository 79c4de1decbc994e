from tests.device_fixtures import card, device, one_card, options, pytest_generate_tests  # noqa: F401
