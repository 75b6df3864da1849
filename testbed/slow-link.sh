#!/bin/sh
# Runs drills/slow-link.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" slow-link "$@"
