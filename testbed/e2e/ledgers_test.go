package e2e

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
)

// fingerprint changes if any file under a folder is written, made or removed.
func fingerprint(t *testing.T, dir string) (all string) {
	check(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			all += fmt.Sprintln(path, info.Size(), info.ModTime())
		}
		return err
	}))
	return all
}

func TestLedgersOfARunningAKilledAndADamagedNode(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west)
	n := d.in(west)
	says := func(got string, want ...string) {
		t.Helper()
		for _, words := range want {
			if !strings.Contains(strings.Join(strings.Fields(got), " "), words) {
				t.Fatalf("%q is not in:\n%s", words, got)
			}
		}
	}
	only := func(filter string) (l ledgerInfo) {
		t.Helper()
		var listed []ledgerInfo
		check(t, json.Unmarshal([]byte(n.command("ledgers list --json "+filter, "").succeeds()), &listed))
		check(t, equal("ledgers with "+filter, len(listed), 1))
		return listed[0]
	}

	n.put("public/default/prices", false, "a=1", "b=2", "a=3")
	n.command("admin topics compact prices", "").succeeds()
	eventually(t, func() error {
		return equal("compacted", strings.Contains(n.get("/admin/v2/persistent/public/default/prices/compaction"), "SUCCESS"), true)
	})
	messages, compacted := only("--topic prices --component managed-ledger"), only("--component compacted-topic")
	says(n.command(fmt.Sprint("ledgers show ", compacted.ID), "").succeeds(), fmt.Sprintf("Compacted to %d:2", messages.ID), "Size 2 entries")
	says(n.command("ledgers usage --topic prices", "").succeeds(), "public 2 5 ", "public/default/prices 2 5 ", "compacted-ledger 1 2 ")
	says(n.command("ledgers verify", "").succeeds(), "nothing is wrong")
	run(t, geminga(t, "ledgers", "show", "1", "--dir", n.Dir), "").fails(1, "is running")

	// The node dies at once, so the ledger's record is most likely only in the metadata's log.
	n.put("public/default/last", false, "a="+strings.Repeat("x", 1000), "b="+strings.Repeat("y", 1000))
	last := only("--topic last")
	d.fault("kill", west)
	before := fingerprint(t, n.Dir)
	says(run(t, geminga(t, "ledgers", "show", fmt.Sprint(last.ID), "--dir", n.Dir), "").succeeds(),
		"State OPEN", "Topic persistent://public/default/last", "Size 2 entries", n.Name+" 2 - -")
	check(t, equal("the folder", fingerprint(t, n.Dir), before))

	d.fault("start", west)
	says(n.command("ledgers verify", "").succeeds(), "nothing is wrong")
	d.fault("stop", west)
	d.fault("corrupt", west)
	d.fault("start", west)
	found := n.command("ledgers verify --settle 0s", "")
	check(t, equal("exit code", found.code, 1))
	says(found.stdout, "lost ", "damaged ", "could not be read")
	status := n.command("status", "")
	check(t, equal("exit code", status.code, 1))
	says(status.stdout, "node "+n.Name+" lacks entries of")
}
