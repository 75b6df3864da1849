#!/bin/sh
# Runs drills/damage-refetched.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" damage-refetched "$@"
