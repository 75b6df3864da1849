#!/bin/sh
# Runs drills/majority-killed.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" majority-killed "$@"
