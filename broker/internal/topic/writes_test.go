package topic

import (
	"testing"
	"time"
)

func TestWritesCoverTheLastMinuteAndThenTakeNoMemory(t *testing.T) {
	var m writeMeter
	for range 10 {
		m.add(0, time.Millisecond, 128)
		m.add(0, time.Millisecond+1, 129)
	}
	m.add(0, 2*time.Second, 2<<20)
	at := func(d time.Duration) time.Time { return processStart.Add(time.Millisecond + d) }
	if w, _ := m.read(at(59 * time.Second)); w.ByLatency != [10]int64{1: 10, 2: 10, 9: 1} || w.BySize != [9]int64{0: 10, 1: 10, 8: 1} || w.Bytes != 2570+2<<20 {
		t.Errorf("within the minute: %+v", w)
	}
	m.forgetIfIdle(at(102 * time.Second))
	if w, recent := m.read(at(102 * time.Second)); !recent || w.ByLatency != [10]int64{1: 3, 2: 3} {
		t.Errorf("when 18 s of that minute are left: %+v", w)
	}
	m.forgetIfIdle(at(2 * time.Minute))
	if m.windows.Load() != nil {
		t.Error("an idle meter keeps its windows")
	}
}

func BenchmarkWriteMeter(b *testing.B) {
	var m writeMeter
	now := time.Now()
	for b.Loop() {
		m.add(time.Since(processStart)-3*time.Millisecond, now.Sub(processStart), 1024)
	}
}
