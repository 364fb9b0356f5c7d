"""Three hosts, each with an address and a disk of its own, and an S3 server, on a bridge that leads nowhere.

Run it under scripts/loopback: python -m tests.support.hosts FOLDER MODEL. It writes what it saw to FOLDER/seen.json.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.processes import BIN, ROOT, wait_until

S3_HOST, SECRET = "10.77.0.254", "canary-" + "s3cr3t" * 4
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": f"http://{S3_HOST}:8333"}
KEYS |= {"AWS_DEFAULT_REGION": "us-east-1"}


def ip(words, *enter):
    subprocess.run([*enter, "ip", *words.split()], check=True)


class Host:
    def __init__(self, number, disk, environment):
        self.address = f"10.77.0.{number}"
        hold = f"mount -t tmpfs tmpfs {disk} && echo up && exec sleep infinity"
        holder = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", hold], stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"up\n"
        self._enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount", f"--wd={disk}"]
        ip(f"link add port{number} type veth peer name eth0 netns {holder.pid}")
        ip(f"link set port{number} master switch up")
        for words in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            ip(words, *self._enter)
        network = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": "eth0"}
        self.environment = environment | network | {"RAY_TMPDIR": str(disk), "RAYLRL_CACHE": f"{disk}/cache"}

    def start_ray(self, log, *options, keys=None):
        common_options = f"--node-ip-address={self.address}", "--object-store-memory=200000000", "--block"
        with log.open("w") as stream:
            command = [*self._enter, BIN / "ray", "start", *common_options, *options]
            node = subprocess.Popen(command, env=self.environment | (keys or {}), stdout=stream, stderr=stream)
        wait_until(lambda: "--block" in log.read_text(), node)

    def run(self, *command):
        done = subprocess.run([*self._enter, *command], env=self.environment, capture_output=True, text=True)
        print(done.stdout, done.stderr, flush=True)
        return {"status": done.returncode, "log": done.stdout + done.stderr}


def start_s3(folder):
    from pyarrow.fs import S3FileSystem

    identity = {"name": "tester", "credentials": [{"accessKey": "tester", "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "s3").mkdir()
    options = (
        f"-dir={folder}/s3 -ip={S3_HOST} -s3 -s3.config={folder}/s3.json -master.volumeSizeLimitMB=64 -volume.max=32"
    )
    with (folder / "s3.log").open("w") as log:
        server = subprocess.Popen(
            ["weed", "server", *options.split(), "-master.telemetry=false"], stdout=log, stderr=log
        )
    keys = {"access_key": "tester", "secret_key": SECRET, "region": "us-east-1", "allow_bucket_creation": True}
    system = S3FileSystem(endpoint_override=KEYS["AWS_ENDPOINT_URL"], **keys)

    def takes_objects():
        try:
            system.create_dir("runs")
            with system.open_output_stream("runs/ready") as stream:
                stream.write(b"1")
        except OSError:
            time.sleep(1)
            return False
        return True

    wait_until(takes_objects, server)
    return system


def main(folder, model):
    from pyarrow.fs import copy_files

    for words in ("link add switch type bridge", f"address add {S3_HOST}/24 dev switch", "link set switch up"):
        ip(words)
    s3 = start_s3(folder)
    (folder / "token").write_text(secrets.token_hex(32))
    environment = {
        name: value for name, value in os.environ.items() if name != "RAY_ADDRESS" and not name.startswith("AWS_")
    }
    environment |= {"RAY_AUTH_TOKEN_PATH": str(folder / "token"), "PATH": f"{BIN}:{os.environ['PATH']}"}
    disk = Path(os.environ["HOSTS_DISK"])
    disk.mkdir()
    head, *workers = (Host(number, disk, environment | {"AWS_EC2_METADATA_DISABLED": "true"}) for number in (1, 2, 3))
    # Only the head has the keys. Only it suits the engine, and no host has room for both learner workers.
    head.start_ray(folder / "head.log", "--head", "--num-cpus=1", "--labels=kind=head", keys=KEYS)
    for host in workers:
        host.start_ray(folder / f"{host.address}.log", f"--address={head.address}:6379", "--num-cpus=1")

    words = [f"models.policy.{word}" for word in (f"path={model}", "dtype=float32", "sampling.max_tokens=8", "lr=1e-2")]
    words += ["task=brevity.py", "data.train=questions.jsonl", "steps=3", "models.policy.labels.kind=head"]
    words += [f"models.policy.learner.{word}" for word in ("workers=2", "cpus=1", "zero=3")]

    def submit(command, *more, before=()):
        start = [BIN / "ray", "job", "submit", "--address=http://127.0.0.1:8265", f"--working-dir={ROOT / 'examples'}"]
        return head.run(*start, "--", *before, "python", "-m", "raylrl", command, *words, *more)

    with_keys = "env", *(f"{name}={value}" for name, value in KEYS.items())
    seen = {
        "node_local": submit("run", f"output={disk}/run"),
        "wrong_key": submit("check", "output=s3://runs/first", before=["env", "AWS_SECRET_ACCESS_KEY=wrong"]),
        "smoke": submit("check", "--smoke", "output=s3://runs/first"),
        "run": submit("run", "output=s3://runs/first"),
        "extended": submit("run", "output=s3://runs/first", "steps=5", "models.policy.learner.workers=1"),
        "export": head.run(*with_keys, BIN / "raylrl", "export", "s3://runs/first", "step=5"),
        "eval": submit("eval", "models.policy.path=s3://runs/first/final/policy"),
        "prepare": submit("prepare", "output=s3://runs/rows/all.jsonl"),
        "rows": submit("rows", "data.train=s3://runs/rows/all.jsonl"),
        "leaks": [host.run("grep", "-rlI", SECRET, disk)["log"] for host in (head, *workers)],
        "routes": [host.run("ip", "route", "show", "default")["log"] for host in (head, *workers)],
    }
    (folder / "seen.json").write_text(json.dumps(seen))
    (folder / "bucket").mkdir()
    copy_files("runs", str(folder / "bucket"), source_filesystem=s3)


if __name__ == "__main__":
    import ctypes

    ctypes.CDLL(None).prctl(36, 1)  # Orphans become our children, so that all of them can be found and ended.
    try:
        main(Path(sys.argv[1]), sys.argv[2])
    finally:
        while children := psutil.Process().children(recursive=True):
            subprocess.run(["kill", "-KILL", *(str(child.pid) for child in children)], capture_output=True)
            psutil.wait_procs(children, timeout=1)
