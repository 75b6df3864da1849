#!/bin/sh
# Runs drills/region-grown.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" region-grown "$@"
