#!/bin/sh
# Runs drills/auto-failover-blips.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" auto-failover-blips "$@"
