"""Run the daemon in the test process, so that it uses the fake cameras."""

import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from raspireader_pad import Client
from raspireader_pad.service.lifecycle import open_daemon


def fetch_metrics(address):
    """Return each sample's value, keyed by its name without the namespace, and its label values."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics", timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name.removeprefix("raspireader_pad_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@contextmanager
def run_daemon(config, *, wait_for_model=False):
    """Run the daemon in a thread, and yield a client with the same `allow_simulated` as `config`."""
    with (
        open_daemon(config, wait_for_model=wait_for_model) as daemon,
        Client(config.endpoint, connect_timeout=30, allow_simulated=config.allow_simulated) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        daemon_future = pool.submit(daemon.run)
        try:
            yield client
        finally:
            daemon.stop()
            daemon_future.result()
