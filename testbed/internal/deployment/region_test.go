package deployment

import (
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"
)

func startRegion(t *testing.T) *Deployment {
	o := options(t, "a")
	o.Nodes = new(3)
	return start(t, o)
}

// exchange sends an opening to a node's advertised address, and reports whether the answer starts to come.
func exchange(t *testing.T, to *node, opening string, patience time.Duration) bool {
	t.Helper()
	conn, err := net.Dial("tcp", to.advertised())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err = io.WriteString(conn, opening); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	return err == nil
}

func TestCutsWithinARegionFollowTheSender(t *testing.T) {
	d := startRegion(t)
	for fault, cuts := range map[string]string{"heal": "", "cut a-1 a-2": "12 21", "isolate a-3": "13 31 23 32", "cut-one-way a-2 a-3": "23 32"} {
		inject(t, d, fault)
		for _, from := range d.nodes {
			for _, to := range d.nodes {
				want, patience := true, 30*time.Second
				if strings.Contains(cuts, from.name[2:]+to.name[2:]) {
					want, patience = false, 50*time.Millisecond
				}
				for _, opening := range []string{
					"GEMINGA/1 calls a " + from.name + " " + to.name + "\n", // the stand-in answers 400
					"GET /raft HTTP/1.1\r\nHost: a\r\nX-Peerurls: http://" + from.advertised() + "\r\n\r\n",
				} {
					if got := exchange(t, to, opening, patience); got != want {
						t.Errorf("after %s, %q to %s: answered %v", fault, opening, to.name, got)
					}
				}
			}
		}
		inject(t, d, "heal")
	}
}

func TestConnectionWithNoSenderCarriesOneRequest(t *testing.T) {
	client := http.Client{Transport: &http.Transport{}}
	response, err := client.Get("http://" + startRegion(t).nodes[0].advertised())
	if err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	if !response.Close {
		t.Error("it was kept open")
	}
}

func TestStartSaysWhatANodeWaitsFor(t *testing.T) {
	d := startRegion(t)
	for faults, want := range map[string]string{
		"kill a-1; wipe a-1; start a-1":         "",
		"kill a; start a-1 a-2":                 "",
		"kill a; start a-2":                     "a-2 runs, but cannot serve until it reaches a majority of a-1, a-2, a-3 that have their data",
		"kill a-1; isolate a-1; start a-1":      "a majority",
		"kill a-1 a-2; wipe a-1; start a-1":     "a majority",
		"kill a; wipe a; start a-1":             "all of a-1, a-2, a-3 are up",
		"kill a; wipe a; start a":               "",
		"kill a-1 a-2; wipe a-1 a-2; start a-1": "the whole region is wiped",
	} {
		var remark string
		for fault := range strings.SplitSeq(faults, ";") {
			remark = inject(t, d, fault)
		}
		if !strings.Contains(remark, want) || (want == "") != (remark == "") {
			t.Errorf("%s: got %q, want %q", faults, remark, want)
		}
		for _, fault := range []string{"heal", "kill a", "wipe a", "start a"} {
			inject(t, d, fault)
		}
	}
}

func TestDiskFaultsNeedAStoppedNode(t *testing.T) {
	d := startRegion(t)
	data := d.nodes[0].dataDir()
	if err := os.Mkdir(data, 0o700); err != nil {
		t.Fatal(err)
	}
	inject(t, d, "stop a-1")
	wantError(t, send(t, d, "wipe a"), "cannot wipe a-2 while it runs")
	wantError(t, send(t, d, "corrupt a"), "cannot corrupt a-2 while it runs")
	wantError(t, send(t, d, "corrupt a-1"), "there is nothing to corrupt")
	if _, err := os.Stat(data); err != nil {
		t.Errorf("a refused wipe took effect: %v", err)
	}
	inject(t, d, "wipe a-1")
	if _, err := os.Stat(data); err == nil {
		t.Error("the data is still there")
	}
}
