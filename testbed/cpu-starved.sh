#!/bin/sh
# Runs drills/cpu-starved.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" cpu-starved "$@"
