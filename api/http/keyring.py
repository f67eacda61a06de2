"""The keys that the API accepts: those of --api-key, and those of --keys-file as it is now."""

import asyncio
import logging
from pathlib import Path
from typing import NoReturn

from common.errors import StartupError
from common.settings import ApiSettings
from common.tenants import BadKeysFile, Tenant, hash_key, parse_keys_file, without_file

POLL_S = 1.0

log = logging.getLogger(__name__)


class Keyring:
    def __init__(self, settings: ApiSettings) -> None:
        self._api_keys = settings.api_key
        self._keys = without_file(settings.api_key, is_alone=True)
        self._former: dict[str, Tenant] = {}
        self._data: bytes | None = None  # of the file, when it was last read
        if settings.keys_file:
            try:
                self._load(settings.keys_file)
            except BadKeysFile as error:
                raise StartupError(f"--keys-file {settings.keys_file} cannot be used: {error}") from error

    @property
    def tenants(self) -> dict[str, Tenant]:
        """By name. It is another object after each change."""
        return self._keys.tenants

    def tenant_of(self, key: bytes) -> Tenant | None:
        """Look a key up by its hash, so that the time taken tells nothing of the keys."""
        return self._keys.by_key_hash.get(hash_key(key))

    def named(self, name: str) -> Tenant:
        """Find a batch job's tenant. One that has left the file finishes what it began, on its last terms."""
        return self._keys.tenants.get(name) or self._former.get(name) or Tenant(name=name)

    async def follow(self, path: Path) -> NoReturn:
        """Read the file again whenever it changes. While it is broken, the last good one holds."""
        last_problem = None
        while True:
            await asyncio.sleep(POLL_S)
            problem = None
            try:
                await asyncio.to_thread(self._load, path)
            except BadKeysFile as error:
                problem = str(error)
            if problem and problem != last_problem:
                log.error("--keys-file %s cannot be used, so the last good one holds: %s", path, problem)
            last_problem = problem

    def _load(self, path: Path) -> None:
        try:
            data = path.expanduser().read_bytes()
        except OSError as error:
            raise BadKeysFile(error.strerror) from error
        if data == self._data:
            return
        self._data = data
        self._former |= self._keys.tenants
        self._keys = parse_keys_file(data, self._api_keys)
        log.info("Read %d tenants from %s", len(self._keys.tenants) - 1, path)
