#!/bin/sh
# Runs drills/damage-given-up.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" damage-given-up "$@"
