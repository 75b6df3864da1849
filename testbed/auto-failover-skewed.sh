#!/bin/sh
# Runs drills/auto-failover-skewed.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" auto-failover-skewed "$@"
