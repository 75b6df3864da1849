#!/bin/sh
# Runs every fuzz target, one after the other.
#
#   testbed/fuzz.sh [TIME [FOLDER...]]    TIME is for each target: 10s unless given
#
# An input that fails is written to testdata/fuzz/ beside its target, where `go test` then runs it.
# FUZZ_WORKERS sets how many processes search at once.
set -eu
cd "$(dirname "$0")/.."

time=${1:-10s}
[ $# -eq 0 ] || shift
[ $# -gt 0 ] || set -- .
module=$(go list -m)
corpus=$(go env GOCACHE)/fuzz/$module
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

folders=$(grep -rl --include='*_test.go' '^func Fuzz' "$@" | sed 's|^\./||; s|/[^/]*$||' | sort -u)
if [ -z "$folders" ]; then
	echo "there is no fuzz target in: $*" >&2
	exit 2
fi

failed=0
for folder in $folders; do
	# `go test -fuzz` would instrument every dependency too, which is slow to build and draws the search away.
	if ! go test -c -o "$work/test" -gcflags="$module/...=-d=libfuzzer" "./$folder"; then
		failed=1
		continue
	fi
	sed -n 's/^func \(Fuzz[A-Za-z0-9_]*\)(.*/\1/p' "$folder"/*_test.go >"$work/targets"
	while read -r target; do
		if (cd "$folder" && "$work/test" -test.run='^$' -test.fuzz="^$target\$" -test.fuzztime="$time" -test.fuzzminimizetime=50x \
			-test.fuzzcachedir="$corpus/$folder" -test.parallel="${FUZZ_WORKERS:-$(getconf _NPROCESSORS_ONLN)}") </dev/null >"$work/log" 2>&1 &&
			grep -q 'new interesting' "$work/log"; then # which it reports only if coverage guides it
			echo "ok    $folder $target: $(sed -n 's/.*\(execs: [0-9]*\) ([^)]*)/\1/p' "$work/log" | tail -n 1)"
		else
			echo "FAIL  $folder $target"
			cat "$work/log"
			failed=1
		fi
	done <"$work/targets"
done
exit "$failed"
