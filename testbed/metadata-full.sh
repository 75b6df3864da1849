#!/bin/sh
# Runs drills/metadata-full.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" metadata-full "$@"
