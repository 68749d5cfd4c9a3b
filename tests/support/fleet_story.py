"""One cluster's life, run by `isolation.run_isolated`. It writes what it sees to facts.json for the tests to judge."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil

from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from support.batches import read_lines, run, screen_line, write_lines
from support.bodies import b64
from support.fleet import ONELOOK, agent, ask, replicas, screenshot, started, wait_for
from support.isolation import require_isolation

KEY, OTHER_KEY = "test-key", "other-key"
MODEL = ["--model", "demo", "--dtype", "float32"]
TRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-e", "signal=none", "-o", "trace"]
JOINING = {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def head_settings():
    (head,) = (p for p in psutil.process_iter() if any(part.endswith("dashboard.py") for part in p.cmdline()))
    found = head.environ()
    return {
        "own_home": found["HOME"] != os.environ["HOME"] and Path(found["HOME"], "ray_bootstrap_config.yaml").exists(),
        "reports": [found["RAY_USAGE_STATS_ENABLED"], found["RAY_USAGE_STATS_REPORT_URL"]],
    }


def follow_ups(url, named):
    """For each of twelve agents, the tokens that its second question found cached, less those that its first did."""
    gains = []
    for seed in range(12 * named, 12 * named + 12):
        png, cached = screenshot(seed), []
        for topic in TOPICS[:2]:
            if named or not cached:  # with a name, even a new connection finds the replica
                client = agent(url, KEY, headers={"x-session-id": f"agent {seed}"} if named else None)
            cached.append(ask(client, png, topic).raw_http_response.json()["usage"]["x_cached_tokens"])
        gains.append(cached[1] - cached[0])
    return gains


def tenants(url):
    """Whether each of three requests encoded its screenshot. They share a session, so one replica gets them all."""
    clients = [agent(url, key, headers={"x-session-id": "shared"}) for key in (KEY, KEY, OTHER_KEY)]
    return ["vision" in ask(client, screenshot(50)).raw_http_response.json()["x_seconds"] for client in clients]


def settings_in_force(url):
    """What a replica makes of a request's own settings, and of the calibration file that it was given."""
    body = {"state": {"image": b64(screenshot(51))}, "questions": {"q": TOPICS[2].question()}}
    with httpx2.Client(base_url=url, headers={"authorization": f"Bearer {KEY}"}, timeout=120) as http:
        plain, small, twice = (
            http.post("/v1/systemone", json=body | more).json()
            for more in ({}, {"x_max_pixels": 4096}, {"x_orders": 2})
        )
    return {
        "smaller": small["x_images"][0]["width"] < plain["x_images"][0]["width"],
        "prompts": twice["usage"]["input_tokens"] / plain["usage"]["input_tokens"],
        "likeliest": max(plain["answers"]["q"]["probabilities"].values()),
    }


def batch(url):
    lines = [screen_line(Path(), seed) for seed in range(100, 106)]
    lines += [line | {"questions": {"q": TOPICS[0].question()}, "expected": {}} for line in lines]
    command = "batch", write_lines(Path("in"), lines), "out", "--url", url, "--api-key", KEY, "--in-flight", 1
    return {"status": run(*command).exit_code, "encoded": ["vision" in r["x_seconds"] for r in read_lines(Path("out"))]}


def overload(url):
    """The replicas are stopped, so that the queue must fill."""
    body = {"state": "text", "questions": {"q": TOPICS[2].question()}}
    headers = {"authorization": f"Bearer {KEY}"}
    with httpx2.Client(base_url=url, headers=headers, timeout=120) as http, ThreadPoolExecutor(32) as pool:
        for replica in (stopped := replicas()):
            replica.suspend()
        sent = [pool.submit(http.post, "/v1/systemone", json=body) for _ in range(32)]
        wait_for(lambda: any(each.done() for each in sent))
        for replica in stopped:
            replica.resume()
    return sorted({(each.result().status_code, each.result().headers.get("retry-after", "")) for each in sent})


def kill_under_load(url):
    outcomes, enough = [], threading.Event()

    def work(seed):
        png, truth = screenshot(seed), TOPICS[2].truth(Screen.random(seed))
        with agent(url, KEY, headers={"x-session-id": f"worker {seed}"}) as client:
            while not enough.is_set():
                try:
                    outcomes.append("right" if ask(client, png).answers["q"].choice == truth else "wrong")
                except Exception as error:
                    outcomes.append(repr(error))

    victim, survivor = replicas()
    with ThreadPoolExecutor(6) as pool:
        workers = [pool.submit(work, seed) for seed in range(200, 206)]
        try:
            wait_for(lambda: len(outcomes) >= 24)
            victim.kill()
            wait_for(lambda: len(outcomes) >= 100)
        finally:
            enough.set()
    for worker in workers:
        worker.result()
    replaced = wait_for(lambda: set(replicas()) - {victim, survivor})
    return {"outcomes": sorted(set(outcomes)), "replaced": len(replaced)}


def from_outside(url):
    """The two ways to deploy on a cluster that is already running."""
    os.environ.update(JOINING)
    command = [*ONELOOK, "serve", *MODEL, "--replicas", "1", "--threads", "1", "--ray-address", "auto"]
    facts = {"taken": subprocess.run(command, capture_output=True, text=True).stderr}
    serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", "--address", "auto"]
    arguments = ["onelook.server.ray_app:build", "model=demo", "dtype=float32", "threads=1", "cache_size=0"]
    subprocess.run([*serve, "--name", "onelook", "--non-blocking", *arguments], check=True)
    client, png = agent(url, KEY), screenshot(1)
    facts["encoded"] = ["vision" in ask(client, png).raw_http_response.json()["x_seconds"] for _ in range(2)]
    facts["without_key"] = httpx2.get(f"{url}/v1/models").status_code
    return facts


def main():
    require_isolation()
    os.environ.update(ONELOOK_API_KEY=f"{KEY} {OTHER_KEY}", RAY_AUTH_TOKEN="test-token")
    command = [*TRACE, *ONELOOK, "serve", *MODEL, "--replicas", 2, "--threads", 1, "--port", 0, "--max-waiting", 8]
    Path("calibration.json").write_text(json.dumps({"temperatures": {"choice": 20}}))
    command += ["--calibration", "calibration.json"]
    facts = {}
    try:
        with started(command, "log", r"Ready on (\S+):") as (tracer, ready):
            url = ready[1]
            facts["listening"] = [c.laddr.ip for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
            facts["head"] = head_settings()
            facts["pages"] = [httpx2.get(url + path).status_code for path in ("/", "/health", "/v1/models")]
            facts["follow_ups"] = {"named": follow_ups(url, True), "unnamed": follow_ups(url, False)}
            facts["tenants"] = tenants(url)
            facts["settings"] = settings_in_force(url)
            facts["batch"] = batch(url)
            facts["overload"] = overload(url)
            facts["kill"] = kill_under_load(url)
            facts["outside"] = from_outside(url)
            psutil.Process(tracer.pid).children()[0].terminate()
            facts["status"] = tracer.wait(120)  # which is when every traced process has ended
    finally:
        Path("facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
