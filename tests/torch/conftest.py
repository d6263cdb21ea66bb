"""Terminates the process pools after the last test."""

from process_pool import process_pools


def pytest_sessionfinish():
    for pool in process_pools.values():
        pool.terminate()
