"""`make bench`."""

import argparse

import cv2

from benchmarks import bounded_work, commands, graphs, images, paths, routes, servers

PARTS = {
    "images": images,
    "servers": servers,
    "graphs": graphs,
    "routes": routes,
    "paths": paths,
    "commands": commands,
    "bounded": bounded_work,
}

parser = argparse.ArgumentParser(description="Time so2net on loopback. Needs wrk, and an otherwise idle machine.")
parser.add_argument("--only", choices=PARTS)
parser.add_argument("--write", action="store_true", help="write the tables to docs/performance.md")
arguments = parser.parse_args()
cv2.setNumThreads(1)
for name in [arguments.only] if arguments.only else PARTS:
    PARTS[name].main(arguments.write)
