package volume

import (
	"errors"
	"maps"
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/stored"
)

const (
	inventoryName = "inventory"

	// ceilingStep is how far ahead of its ledgers an active volume's ceiling is set, so that few new
	// ledgers have to wait for the inventory to be written. An id's low 13 bits are its region's
	// tag, so this is 128 ledgers.
	ceilingStep = 128 << 13

	everyLedger = math.MaxInt64
)

// inventory lists the volumes that should exist, so that one is missed even if no file of it is
// left. Ledger ids only grow, so the highest id that a volume may hold, its ceiling, is enough to
// keep the doubt about such a loss from later ledgers. The file holds its frame twice.
//
//	doubted+1 | number of volumes | for each: id, ceiling+1
type inventory struct {
	path    string
	doubted atomic.Int64 // any ledger up to this id may have lost entries; -1 for none

	mu       sync.Mutex
	ceilings map[int64]int64
}

// readInventory returns an empty inventory with any error.
func readInventory(path string) (*inventory, error) {
	inv := &inventory{path: path, ceilings: map[int64]int64{}}
	inv.doubted.Store(-1)
	data, err := os.ReadFile(path)
	if err != nil {
		return inv, err
	}
	body, _, err := parseFrame(path, kindInventory, data)
	if errors.Is(err, ErrDamaged) {
		body, _, err = parseFrame(path, kindInventory, data[len(data)/2:])
	}
	if err != nil {
		return inv, err
	}
	d := decoder{Fields: stored.Read(body)}
	doubted, ceilings := d.Int()-1, map[int64]int64{}
	for range d.Count() {
		id := d.Int()
		ceilings[id] = d.Int() - 1
	}
	if err := d.finish(path); err != nil {
		return inv, err
	}
	inv.doubted.Store(doubted)
	inv.ceilings = ceilings
	return inv, nil
}

// replace changes the inventory durably or not at all. inv.mu is held, or the store is not open yet.
func (inv *inventory) replace(doubted int64, ceilings map[int64]int64) error {
	body := stored.AppendInts(nil, doubted+1, int64(len(ceilings)))
	for _, id := range slices.Sorted(maps.Keys(ceilings)) {
		body = stored.AppendInts(body, id, ceilings[id]+1)
	}
	if err := writeRecord(inv.path, frame(frame(nil, kindInventory, body), kindInventory, body)); err != nil {
		return err
	}
	inv.doubted.Store(doubted)
	inv.ceilings = ceilings
	return nil
}

func (inv *inventory) list(id, ceiling int64) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	ceilings := maps.Clone(inv.ceilings)
	ceilings[id] = ceiling
	return inv.replace(inv.doubted.Load(), ceilings)
}

func (inv *inventory) unlist(id int64) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if _, listed := inv.ceilings[id]; !listed {
		return nil
	}
	ceilings := maps.Clone(inv.ceilings)
	delete(ceilings, id)
	return inv.replace(inv.doubted.Load(), ceilings)
}

func ceilingAbove(ledger int64) int64 {
	return min(ledger, everyLedger-ceilingStep) + ceilingStep
}
