#!/bin/sh
# Runs drills/unannounced.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" unannounced "$@"
