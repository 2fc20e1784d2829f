"""Jobs that are killed, in a process of their own: `python -m ... FUNCTION SOURCE MODEL OUT`."""

import ipaddress
import json
import os
import random
import signal
import sys
import time

import psutil
import torch

from deixis.workflows.labelling.run import label

JOB = {"format": "yolo", "threshold": 0.2, "precision": "float32", "stride": 2}
SLOW_JOB = JOB | {"size": 256}  # the workers are still busy when the first results arrive


def kill_until_finished(source, model, out):
    """Runs are forks, which need not import anything. The time that they get grows."""
    torch.set_num_threads(1)
    start = time.monotonic()
    label(source, None, f"{out}-uninterrupted", model=model, **JOB)
    span, rng, kills = time.monotonic() - start, random.Random(0), 0
    while True:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            notify_parent = lambda *_, pipe=writer: os.write(pipe, b".")  # noqa: E731
            label(source, None, out, model=model, on_progress=notify_parent, **JOB)
            os._exit(0)
        os.close(writer)
        os.read(reader, 1)
        time.sleep(rng.uniform(0, span * 0.01 * 1.25**kills))
        os.kill(child, signal.SIGKILL)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            return {"kills": kills, "status": status}
        os.close(reader)
        kills += 1


def kill_ray_worker(source, model, out):
    report = {}

    def kill_busiest_worker(done, total):
        if done >= 1 and not report:
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            commands = {process: " ".join(process.cmdline()) for process in processes}
            workers = [x for x in processes if commands[x].startswith("ray::Worker")]
            if len(workers) < 2:
                return
            sockets = [socket for process in processes for socket in process.net_connections()]
            hosts = {end.ip for x in sockets for end in (x.laddr, x.raddr) if end}
            report["open"] = [x for x in hosts if not is_loopback(x)]
            report["dashboards"] = sum("dashboard.py" in x for x in commands.values())
            report["workers"], report["left"] = len(workers), total - done
            max(workers, key=lambda x: x.cpu_times().user).kill()

    label(
        source,
        None,
        out,
        model=model,
        ray=True,
        workers=2,
        on_progress=kill_busiest_worker,
        **SLOW_JOB,
    )
    return report


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
