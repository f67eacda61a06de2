"""Headless Chromium."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.commands import program

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = program("chromium", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
