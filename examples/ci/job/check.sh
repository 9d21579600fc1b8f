#!/bin/sh
# Nothing that this does can touch the machine that runs the job.
set -eu

ip link add probe type dummy
ip address add 192.0.2.1/24 dev probe
ip link set probe up
ping -c 1 192.0.2.1
