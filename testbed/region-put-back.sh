#!/bin/sh
# Runs drills/region-put-back.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" region-put-back "$@"
