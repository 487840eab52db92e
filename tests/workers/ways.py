"""Each transport, with plain subprocesses that get their tickets from the environment."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from eventbus.workers import RedisTransport, invite

HEAD = """
import logging, os, sys, eventbus as bus
from eventbus.workers import RedisTransport, invite, join
from tests.workers import jobs
logging.disable()
url = os.environ["REDIS"]
transport = RedisTransport(__import__("redis").Redis.from_url(url)) if url else None
dropped = []
bus.events_dropped.connect(lambda sender, count, reason: dropped.append(count), weak=False)
"""


class Way:
    def __init__(self, server):
        self.server = server
        self.transport = server and RedisTransport(server.client())

    def invite(self, **options):
        return invite(self.transport, **options)

    def run(self, program, ticket=""):
        environment = {**os.environ, "TICKET": ticket, "REDIS": self.server.url if self.server else ""}
        command, root = [sys.executable, "-c", HEAD + program], Path(__file__).parents[2]
        return subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True)

    def start(self, job, ticket=None):
        """The process prints how the job ended, and how many events it was told were dropped."""
        program = f"""
try:
    with join(os.environ["TICKET"], transport):
        {job}
    print("done", sum(dropped))
except bus.RunStopped as stop:
    print(type(stop).__name__, sum(dropped))
"""
        return self.run(program, self.invite() if ticket is None else ticket)

    def post(self, ticket, *messages):
        """Send raw messages to a ticket's home."""
        _, address, _ = destination_of(ticket)
        if self.server:
            return [self.server.client().xadd(f"eventbus:home:{address}", {"batch": each}) for each in messages]
        with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(ConnectionError):
            line.connect(address)
            line.sendall(b"\n".join(messages) + b"\n")


def destination_of(ticket):
    return json.loads(base64.urlsafe_b64decode(ticket.partition(".")[2]))["to"][0]


def batch(ticket, *items, first=0, job="j1"):
    return json.dumps({"ticket": destination_of(ticket)[2], "job": job, "first": first, "items": items}).encode()


def ending(process):
    how, dropped = process.communicate(timeout=60)[0].split()
    return how, int(dropped)
