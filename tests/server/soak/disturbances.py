"""What befalls a server, besides its front-ends. Each lasts for a moment."""

import contextlib
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

import winnow
from harness import ADS, BOOKS, paused
from stubs import busy_streams

TOKENS = f"{ADS} ads\n{BOOKS} books\n"
LEASE = 4


class Disturbances:
    def __init__(self, server, tokens, rig):
        """`rig` has a sequence, which must survive them all."""
        self.server, self.tokens, self.rig = server, tokens, rig
        (self.sequence,) = rig.held

    def all(self):
        return [self.pause, self.flood, self.crowd, self.hog_streams, self.watch, self.add_token]

    def pause(self):
        with paused(self.server):
            time.sleep(LEASE + 0.5)

    def flood(self):
        host, port = self.server.address.split(":")
        process = self.server.process.pid
        usual = resource.prlimit(process, resource.RLIMIT_NOFILE)
        resource.prlimit(process, resource.RLIMIT_NOFILE, (300, usual[1]))
        with contextlib.ExitStack() as connections:
            for _ in range(400):
                connections.enter_context(socket.create_connection((host, int(port))))
            time.sleep(0.3)
        resource.prlimit(process, resource.RLIMIT_NOFILE, usual)

    def crowd(self):
        """Fills the queue with dense attention."""
        q, end = self.rig.q(64), time.monotonic() + 1

        def attend(_):
            while time.monotonic() < end:
                with contextlib.suppress(winnow.ResourceExhaustedError):
                    self.rig.cache.attend(self.sequence, 0, q, lengths=64, selection=winnow.DENSE)

        with ThreadPoolExecutor(12) as threads:
            list(threads.map(attend, range(12)))

    def hog_streams(self):
        with busy_streams(self.server, 64, ADS) as taken:
            assert taken < 64

    def watch(self):
        with grpc.insecure_channel(self.server.address) as channel:
            health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
            watchers = [health.Watch(request) for _ in range(150)]
            time.sleep(0.3)
            for watcher in watchers:
                watcher.cancel()

    def add_token(self):
        self.tokens.write_text(f"{TOKENS}{time.monotonic_ns():020} guest\n")
