"""The sink that sends digests to a webhook. A change stays queued until its message is taken."""

import time
from collections.abc import Callable, Collection
from itertools import islice

from ti_watchdog.delivery.courier import DeliveryError
from ti_watchdog.delivery.digests import Digest, Digests
from ti_watchdog.delivery.endpoint import Endpoint
from ti_watchdog.delivery.messages import INCIDENTS_IN_FULL, Compose
from ti_watchdog.delivery.receipts import Receipts
from ti_watchdog.incident import Confidence
from ti_watchdog.store import backlog
from ti_watchdog.store.store import Store

# With these, a long outage's backlog stays on disk.
MOST_DIGESTS = 2000
MOST_CHANGES = 100_000


class Webhook:
    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        compose: Compose,
        kinds: Collection[str],
        base_url: str | None = None,
        confirmed_only: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name = name
        self._endpoint = endpoint
        self._compose = compose
        self._kinds = kinds
        self._base_url = base_url
        self._confirmed_only = confirmed_only
        self._clock = clock
        self._receipts: Receipts | None = None
        self._digests = Digests()
        self._unsent: Digest | None = None

    def drain(self, store: Store, is_last_round: bool) -> None:
        if self._receipts is None or self._receipts.store is not store:
            self._receipts = Receipts(store, self.name)
            self._digests, self._unsent = Digests(), None
        if self._unsent:
            try:
                self._send(store, self._unsent)
            except DeliveryError as error:
                error.is_repeat = True
                raise
            self._receipts.note(self._digests.finished_through)
        self._gather(store)
        for digest in self._digests.take_ready(self._clock(), hurry=is_last_round):
            self._send(store, digest)
            self._receipts.note(self._digests.finished_through)
        self._receipts.note(self._digests.finished_through)
        self._receipts.save()

    def _gather(self, store: Store) -> None:
        digests = self._digests
        while (
            len(digests) < MOST_DIGESTS
            and digests.read_through - digests.finished_through < MOST_CHANGES
            and (headers := backlog.headers(store.file, self.name, digests.read_through))
        ):
            for header in headers:
                if self._wants(header):
                    digests.add(header, self._clock())
                else:
                    digests.skip(header)

    def _wants(self, header: backlog.Header) -> bool:
        is_sure_enough = header.confidence == Confidence.CONFIRMED or not self._confirmed_only
        return header.kind in self._kinds and is_sure_enough and not header.before_start

    def _send(self, store: Store, digest: Digest) -> None:
        # Kept as it is until it is taken, so that every retry has the same key.
        self._unsent = digest
        incidents = backlog.incidents_at(
            store.file, islice(digest.seqs.values(), INCIDENTS_IN_FULL)
        )
        if incidents:  # Retention drops what could not be delivered for very long.
            message = self._compose(digest, incidents, self._base_url)
            self._endpoint.post(message, digest.idempotency_key)
        self._unsent = None
