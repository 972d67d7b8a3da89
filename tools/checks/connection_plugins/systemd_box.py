"""An Ansible connection to a container of systemd_box.sh, whose directory is `ansible_host`."""

import shlex
import subprocess
from pathlib import Path

from ansible.plugins.connection import ConnectionBase

DOCUMENTATION = """
name: systemd_box
short_description: Run tasks in a container of systemd_box.sh
options:
  directory:
    vars: [{name: ansible_host}]
"""
SCRIPT_PATH = Path(__file__).parents[1] / "systemd_box.sh"


class Connection(ConnectionBase):
    transport = "systemd_box"

    def _connect(self):
        return self

    def exec_command(self, cmd, in_data=None, sudoable=True):
        command = [SCRIPT_PATH, "run", self.get_option("directory"), "sh", "-c", cmd]
        process = subprocess.run(command, input=in_data or b"", capture_output=True)
        return process.returncode, process.stdout, process.stderr

    def put_file(self, in_path, out_path):
        status, _, stderr = self.exec_command(f"cat >{shlex.quote(out_path)}", Path(in_path).read_bytes())
        if status:
            raise OSError(f"cannot write {out_path}: {stderr.decode()}")

    def fetch_file(self, in_path, out_path):
        raise NotImplementedError("the playbook fetches no file")

    def close(self):
        """Each command is a process of its own, so nothing stays open."""
