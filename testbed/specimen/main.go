// Specimen has a binary write two regions' data folders, with every stored format in them, and packs them.
//
//	go run ./testbed/specimen [-nodes 3] GEMINGA testbed/e2e/testdata/specimens/VERSION.tar.gz
//
// Nothing in them may expire: retention has no limit, and no policy acts on age or inactivity.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/specimen"
)

const (
	west, east = "us-west", "eu-central"
	timeout    = 3 * time.Minute
)

func main() {
	log.SetFlags(0)
	nodes := flag.Int("nodes", 1, "nodes in each region")
	flag.Parse()
	if flag.NArg() != 2 {
		log.Fatal("Usage: go run ./testbed/specimen [-nodes N] GEMINGA FILE.tar.gz")
	}
	binary, out := flag.Arg(0), flag.Arg(1)
	if _, err := os.Stat(out); err == nil {
		log.Fatalf("%s exists, and a specimen is never replaced", out)
	}
	version, err := exec.Command(binary, "version").Output()
	must(err)
	dir, err := os.MkdirTemp("", "geminga-specimen-")
	must(err)
	log.Println("Working in", dir) // it stays after a failure, for its logs

	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	w := &writer{ctx: ctx, logs: map[place][]specimen.Message{}}
	w.contents = specimen.Contents{Version: strings.TrimSpace(string(version)), Regions: []string{west, east}, Nodes: *nodes}
	w.deployment, err = deployment.Start(ctx, deployment.Options{
		Binary: binary, Dir: dir, Regions: w.contents.Regions, Nodes: nodes, BasePort: new(0), Warnings: os.Stderr,
		Env: []string{"GEMINGA_STORAGE_LEDGER_SIZE=64KiB"},
	})
	must(err)
	w.write()
	must(w.deployment.Close())
	must(checkVolumes(filepath.Join(dir, west+"-1/data/ledgers/volumes")))

	packed, err := specimen.Pack(dir, w.contents)
	must(err)
	must(cmp.Or(os.WriteFile(out, packed, 0o644), os.RemoveAll(dir)))
	log.Printf("Wrote %s, of %d KiB", out, len(packed)>>10)
}

func checkVolumes(dir string) error {
	volumes, _ := filepath.Glob(filepath.Join(dir, "*[0-9]"))
	seals, _ := filepath.Glob(filepath.Join(dir, "*.seal"))
	if len(seals) == 0 || len(seals) == len(volumes) {
		return fmt.Errorf("%d of the %d volumes are sealed, and there must be one of each kind", len(seals), len(volumes))
	}
	return nil
}

// must ends the program, and with it the nodes.
func must(err error) {
	if err != nil {
		log.Panic(err)
	}
}
