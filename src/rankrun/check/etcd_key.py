"""Leader election for the etcd backends, which have no distinguished node: the first to write the key leads."""

import importlib
import logging
from urllib.parse import quote

from rankrun.model.spec import RendezvousSpec
from rankrun.utils.errors import log_and_suppress

TTL_SECONDS = 9
"""How long the key remains after its leader is killed."""

logger = logging.getLogger(__name__)


class EtcdLeaderKey:
    """All methods block. Uses the same client and API as a launch, so it fails where a launch would."""

    def __init__(self, rendezvous: RendezvousSpec) -> None:
        self._etcd = importlib.import_module("etcd")
        settings = rendezvous.settings
        # torch's two etcd backends use different names for the same settings.
        names = ("cert", "key", "cacert") if rendezvous.backend == "etcd" else ("ssl_cert", "ssl_cert_key", "ca_cert")
        certificate, private_key, ca_certificate = map(settings.get, names)
        self._client = self._etcd.Client(
            f"[{rendezvous.host}]" if ":" in rendezvous.host else rendezvous.host,
            rendezvous.port,
            protocol=settings.get("protocol", "http").strip().lower(),
            cert=(certificate, private_key) if certificate and private_key else certificate,
            ca_cert=ca_certificate,
            read_timeout=TTL_SECONDS // 2,
        )
        self._key = f"/rankrun/check/{quote(rendezvous.run_id, safe='')}"

    def claim_leadership(self, address: str) -> str:
        """Write `address` unless the key exists, and return the key's value. If that is `address`, renew the TTL."""
        while True:
            with log_and_suppress(logger, f"create {self._key}", self._etcd.EtcdAlreadyExist):
                return str(self._client.write(self._key, address, ttl=TTL_SECONDS, prevExist=False).value)
            with log_and_suppress(
                logger, f"read or renew {self._key}", self._etcd.EtcdKeyNotFound, self._etcd.EtcdCompareFailed
            ):
                if (leader_address := str(self._client.read(self._key).value)) == address:
                    self._client.write(self._key, address, ttl=TTL_SECONDS, prevValue=address)
                return leader_address

    def release_leadership(self, address: str) -> None:
        self._client.delete(self._key, prevValue=address)
