package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

type drillResult struct {
	Verdict, Kept, Repeat string
	Reason                string
	Faults, Receipted     int
	Lost                  *int
	Checks                []struct {
		Name, Unknown string
		Holds         bool
	}
}

// runDrill runs the command on a drill of one node, and returns what report.json says of it.
func runDrill(t *testing.T, text string, flags ...string) (result, drillResult) {
	t.Helper()
	dir := t.TempDir()
	file := filepath.Join(dir, "mine.yaml")
	check(t, os.WriteFile(file, []byte("regions: [solo]\n"+text), 0o644))
	ended := run(t, geminga(t, append([]string{"drill", file, "--seed", "7", "--report", dir}, flags...)...), "")
	t.Log(ended.stdout)
	var report struct{ Drills [1]drillResult }
	data, err := os.ReadFile(filepath.Join(dir, "report.json"))
	check(t, err)
	check(t, json.Unmarshal(data, &report))
	return ended, report.Drills[0]
}

func TestADrillThatLosesNothingPasses(t *testing.T) {
	t.Parallel()
	ended, drill := runDrill(t, "steps: [kill solo]")
	ended.succeeds()
	if drill.Verdict != "passed" || drill.Faults != 1 || drill.Receipted == 0 || drill.Lost == nil || *drill.Lost != 0 || drill.Kept != "" {
		t.Errorf("the report has %+v", drill)
	}
}

func TestADrillThatLosesMessagesFailsAndKeepsItsLogs(t *testing.T) {
	t.Parallel()
	ended, drill := runDrill(t, "patience: 1s\nworkloads: []\nsteps: [kill solo, wipe solo]")
	ended.fails(1, "mine: failed")
	if drill.Verdict != "failed" || drill.Lost == nil || *drill.Lost == 0 || !strings.HasSuffix(drill.Repeat, " --seed 7") {
		t.Errorf("the report has %+v", drill)
	}
	for _, words := range []string{"Does not hold: every receipted message is in every region", drill.Kept, drill.Repeat} {
		check(t, equal(fmt.Sprintf("the output has %q", words), strings.Contains(ended.stdout, words), true))
	}
	for _, name := range []string{"history.json", "clients.log", "solo-1/geminga.log", "solo-1/geminga.yaml"} {
		if info, err := os.Stat(filepath.Join(drill.Kept, name)); err != nil || info.Size() == 0 {
			t.Errorf("%s was not kept: %v", name, err)
		}
	}
}

func TestADrillWhoseLogsCannotBeReadBackDoesNotKnowWhatIsLost(t *testing.T) {
	t.Parallel()
	// The node starts once, and never again.
	program := filepath.Join(t.TempDir(), "once")
	script := fmt.Sprintf("#!/bin/sh\nmkdir \"$0.started\" && exec %q \"$@\"\n", geminga(t).Path)
	check(t, os.WriteFile(program, []byte(script), 0o755))
	ended, drill := runDrill(t, "patience: 1s\nsteps: [kill solo]", "--binary", program)
	ended.fails(1, "mine: failed")
	if drill.Lost != nil || drill.Receipted == 0 || !strings.Contains(drill.Reason, "could not be read back") {
		t.Errorf("the report has %+v", drill)
	}
	for _, c := range drill.Checks {
		if strings.Contains(c.Name, "message") || strings.Contains(c.Name, "twice") {
			check(t, equal(fmt.Sprintf("%+v is unknown", c), !c.Holds && c.Unknown != "", true))
		}
	}
}
