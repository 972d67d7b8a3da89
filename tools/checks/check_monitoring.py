"""Check the metrics, alert rules and dashboard with promtool, and a Prometheus that scrapes a daemon.

python tools/checks/check_monitoring.py     # needs prometheus and promtool on PATH
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from raspireader_pad import Client
from raspireader_pad.config import Config
from raspireader_pad.service import metrics
from raspireader_pad.service.drift import MIN_SAMPLE_COUNT
from raspireader_pad.service.lifecycle import open_daemon

ROOT = Path(__file__).resolve().parents[2]
GRAFANA_VARIABLES = {"$instance": ".+", "$__rate_interval": "5m", "$__range": "5m"}


def find_free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def start_daemon(stack: ExitStack, directory: Path) -> Config:
    metrics.THERMAL_ZONE = directory / "temperature"  # a virtual machine has no sensor
    metrics.THERMAL_ZONE.write_text("55000")
    config = Config(
        reader="simulated",
        model="demo",
        state_dir=str(directory / "state"),
        endpoint=f"ipc://{directory}/request",
        events=f"ipc://{directory}/events",
        metrics=find_free_address(),
    )
    daemon = stack.enter_context(open_daemon(config))
    stack.enter_context(ThreadPoolExecutor(1)).submit(daemon.run)
    stack.callback(daemon.stop)
    return config


def start_prometheus(stack: ExitStack, directory: Path, target: str) -> str:
    address, config_path = find_free_address(), directory / "prometheus.yml"
    job = {"job_name": "raspireader-pad", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    config_path.write_text(json.dumps({"scrape_configs": [job]}))
    command = [
        "prometheus",
        f"--config.file={config_path}",
        f"--storage.tsdb.path={directory}/data",
        f"--web.listen-address={address}",
        "--log.level=error",
    ]
    stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
    return address


def has_data(address: str, expression: str) -> bool:
    for name, value in GRAFANA_VARIABLES.items():
        expression = expression.replace(name, value)
    command = ["promtool", "query", "instant", "--format=json", f"http://{address}", expression]
    process = subprocess.run(command, stdout=subprocess.PIPE)
    return process.returncode == 0 and bool(json.loads(process.stdout))


def main() -> None:
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", ROOT / "deploy/alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tools/checks/alerts_test.yml"], check=True)
    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pad-")))
        config = start_daemon(stack, directory)
        address = start_prometheus(stack, directory, config.metrics)
        with Client(config.endpoint, allow_simulated=True) as client:
            for _ in range(MIN_SAMPLE_COUNT + 5):
                client.verify(60)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{config.metrics}/metrics", timeout=60) as response:
            subprocess.run(["promtool", "check", "metrics"], input=response.read(), check=True)
        print("The metrics pass promtool's lint.")
        empty_expressions, deadline = expressions, time.monotonic() + 60
        while empty_expressions and time.monotonic() < deadline:
            time.sleep(2)
            empty_expressions = [item for item in empty_expressions if not has_data(address, item)]
    if empty_expressions:
        sys.exit("\n".join(["These dashboard queries return no data:", *empty_expressions]))
    print(f"All {len(expressions)} dashboard queries return data.")


if __name__ == "__main__":
    main()
