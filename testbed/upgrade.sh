#!/bin/sh
# Runs drills/upgrade.yaml. Takes --previous BINARY, --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" upgrade "$@"
