#!/bin/sh
# Runs drills/node-put-back.yaml. Takes --seed N and --report DIR.
exec "$(dirname "$0")/drill.sh" node-put-back "$@"
