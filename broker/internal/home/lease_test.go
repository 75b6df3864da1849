package home

import (
	"testing"
	"time"
)

func TestALeaseThatHasRunOutStaysOver(t *testing.T) {
	var none *Lease
	l := &Lease{}
	l.until.Store(int64(clock() + time.Hour))
	if none.Over() || l.Over() || !l.extend(clock()-1) {
		t.Fatal("a lease that holds counts as over")
	}
	if l.extend(clock()+time.Hour) || !l.Over() {
		t.Error("a lease was extended after its end")
	}
}
