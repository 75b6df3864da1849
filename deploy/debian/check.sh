#!/usr/bin/env bash
# Installs the package on this machine, uses it, and takes it away again with the user and the data that it made.
# Usage, as root: deploy/debian/check.sh PACKAGE.deb
set -euo pipefail
readonly package=${1:?name the package} unit=/lib/systemd/system/geminga.service
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

fail() {
  echo "$*" >&2
  exit 1
}

((EUID == 0)) || fail "This needs root."
if getent passwd geminga >/dev/null || [[ -e /usr/bin/geminga || -e /etc/geminga || -e /var/lib/geminga ]]; then
  fail "This machine has Geminga, its user or its data already. They are left alone."
fi

work=$(mktemp -d) running=
clean_up() {
  if [[ -n $running ]]; then
    if kill "$running"; then wait "$running" || true; fi
    cat "$work/log" >&2
  fi
  dpkg --purge geminga >/dev/null 2>&1 || true
  userdel geminga || true
  rm -rf "$work" /var/lib/geminga
}
trap clean_up EXIT

# start runs a command as the packaged user, and waits until it has printed the words.
start() {
  local words=$1
  shift
  : >"$work/log"
  setpriv --reuid geminga --regid geminga --clear-groups --no-new-privs env -C /var/lib/geminga "$@" >>"$work/log" 2>&1 &
  running=$!
  for _ in {1..600}; do
    if grep -q "$words" "$work/log"; then return; fi
    kill -0 "$running" || break
    sleep 0.1
  done
  fail "$* did not start."
}

stop() {
  kill "$running"
  wait "$running" || fail "It did not stop cleanly."
  running=
}

# url prints the nth client address in the output of what was started.
url() { grep -o 'pulsar://[0-9a-z.:]*' "$work/log" | awk '!seen[$0]++' | sed -n "$1p"; }

expect() {
  local got
  got=$(geminga consume "$2" -s check --count 1 --idle-timeout 30s --url "$3")
  [[ $got == "$1" ]] || fail "$3 gave \"$got\", not \"$1\"."
}

dpkg --install "$package"
geminga version
# It exits 0 after a mere warning, such as a misspelt key.
problems=$(systemd-analyze verify "$unit" 2>&1) || fail "$problems"
[[ $problems != *geminga* ]] || fail "$problems"

echo "Three regions: published in one, read in another"
start Ctrl-C geminga up --dir /var/lib/geminga/trial --base-port 0
echo across | geminga produce public/global/check --url "$(url 1)"
expect across public/global/check "$(url 3)"
stop

echo "The unit's command with the packaged configuration, before and after a restart"
read -ra serve < <(sed -n 's/^ExecStart=//p' "$unit")
serve=(GEMINGA_LISTEN_{PULSAR,HTTP,NODE,GEO}"=127.0.0.1:0" "${serve[@]}")
start serves "${serve[@]}"
echo kept | geminga produce check --url "$(url 1)"
stop
start serves "${serve[@]}"
expect kept check "$(url 1)"
stop

said=$(dpkg --purge geminga 2>&1)
[[ ! -e /usr/bin/geminga && ! -e /etc/geminga ]] || fail "The purge left the program or its configuration."
[[ -s /var/lib/geminga/standalone-1/node.json && $said == *"is kept in /var/lib/geminga"* ]] || fail "The purge did not keep the data and say so: $said"
echo "The package works, and its purge keeps the data."
