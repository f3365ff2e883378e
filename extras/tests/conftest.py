from tests.helpers import cache, fit, offline_in_an_empty_folder, run_main, starter  # noqa: F401
