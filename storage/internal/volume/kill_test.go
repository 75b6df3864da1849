package volume

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/tier"
)

const (
	childDirVariable = "VOLUME_TEST_CHILD_DIR"
	childVolumeSize  = 1 << 20
	keptLedgers      = 3
)

func mixedSizes(ledger, entry int64) int { return int((ledger*7919 + entry*104729) % 3000) }

// writeUntilKilled is the child process. It prints each acknowledged batch, and keeps the store
// busy with sealing, copying and removing too.
func writeUntilKilled(dir string) {
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // ends when the parent does
		os.Exit(1)
	}()
	f := &fixture{size: mixedSizes}
	s, err := open(Options{Dir: dir, VolumeSize: childVolumeSize}, probeDisk, time.Hour)
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		for now := time.Now(); ; now = now.Add(reclaimDelay) {
			if err := s.maintain(now); err != nil {
				log.Fatal(err)
			}
			<-time.After(5 * time.Millisecond)
		}
	}()
	var next [keptLedgers]int64
	for ledger := range next {
		if held := s.Contents(int64(ledger)).Ranges; len(held) > 0 {
			next[ledger] = held[0].End
		}
	}
	window := make(chan struct{}, 16)
	for doomed := int64(keptLedgers); ; doomed++ {
		window <- struct{}{}
		ledger := doomed % keptLedgers
		first, end := next[ledger], next[ledger]+1+doomed%4
		next[ledger] = end
		s.Append(f.batch(doomed, 0, 10), func(error) { s.Drop(doomed) })
		s.Append(f.batch(ledger, first, end), func(err error) {
			if err != nil {
				log.Fatal(err)
			}
			fmt.Println(ledger, end)
			<-window
		})
	}
}

func TestKillLosesNothingAcknowledged(t *testing.T) {
	tier.Full(t)
	f := closedFixture(t, t.TempDir(), childVolumeSize)
	f.capacity, f.size = 16<<30, mixedSizes
	random := rand.New(rand.NewPCG(1, 2))
	var acknowledged [keptLedgers]int64
	for range 12 {
		child := exec.Command(os.Args[0])
		child.Env = append(os.Environ(), childDirVariable+"="+f.opts.Dir)
		child.Stderr = os.Stderr
		_, err := child.StdinPipe()
		f.must(err)
		output, err := child.StdoutPipe()
		f.must(err)
		f.must(child.Start())
		countdown := 1 + random.IntN(400)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			var ledger, end int64
			_, err := fmt.Sscan(lines.Text(), &ledger, &end)
			f.must(err)
			acknowledged[ledger] = end
			countdown--
			if countdown == 0 {
				f.must(child.Process.Kill())
			}
		}
		if err := child.Wait(); countdown > 0 {
			t.Fatalf("the child ended by itself: %v", err)
		}

		f.open()
		for ledger, end := range acknowledged {
			f.wantEntries(int64(ledger), 0, end)
			if f.Contents(int64(ledger)).Doubtful {
				t.Fatalf("a kill alone made ledger %d doubtful", ledger)
			}
		}
		f.close()
	}
}
