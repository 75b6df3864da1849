package load

import (
	"bytes"
	"compress/flate"
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

func TestQuantilesAreWithinOnePercentAndNeverLow(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := rapid.SliceOfN(rapid.Int64Range(0, math.MaxInt64), 1, 200).Draw(t, "values")
		q := rapid.Float64Range(0, 1).Draw(t, "q")
		var h Histogram
		for _, value := range values {
			h.Record(time.Duration(value))
		}
		slices.Sort(values)
		exact := values[max(int(math.Ceil(q*float64(len(values))))-1, 0)]
		if got := int64(h.Quantile(q)); got < exact || got-exact > exact/128 {
			t.Fatalf("got %d for %d", got, exact)
		}
		if h.Count() != int64(len(values)) || int64(h.Quantile(1)) != values[len(values)-1] {
			t.Fatalf("got %d values up to %d", h.Count(), h.Quantile(1))
		}
	})
}

func TestPayloadsDoNotCompress(t *testing.T) {
	var packed bytes.Buffer
	packer, _ := flate.NewWriter(&packed, flate.DefaultCompression)
	source := newPayloads(1024)
	for range 256 {
		_, _ = packer.Write(source.next())
	}
	if err := packer.Close(); err != nil || packed.Len() < 256*1024 {
		t.Fatalf("they shrank to %d bytes (%v)", packed.Len(), err)
	}
}

// broker answers each message as its function says.
type broker func(payload []byte, done func(error))

func (b broker) Send(_ context.Context, payload []byte, done func(error)) error {
	b(payload, done)
	return nil
}
func (broker) Flush(context.Context) error { return nil }
func (broker) Close()                      {}

func TestAStallIsChargedToEveryMessageThatItHeldUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMeter(time.Minute)
		err := m.Publish(t.Context(), broker(func(payload []byte, done func(error)) {
			if m.Sent.Load() == 1501 {
				time.Sleep(time.Second) // past the end of the run
			}
			m.ReceiveStamped(payload)
			done(nil)
		}), Plan{Size: 16, Rate: 1000, Duration: 2 * time.Second, TimeReceipts: true, Stamp: true})
		if err != nil || m.Receipted.Load() != 2000 {
			t.Fatalf("%d receipts (%v)", m.Receipted.Load(), err)
		}
		// The last 500 waited from 501 to 1,000 ms. Timed from its send, only one would have waited at all.
		for _, h := range []*Histogram{&m.ToReceipt, &m.ToDelivery} {
			if p50, p90 := h.Quantile(0.5), h.Quantile(0.9); p50 != 0 || p90 < 799*time.Millisecond || p90 > 807*time.Millisecond {
				t.Errorf("p50 is %v and p90 %v", p50, p90)
			}
		}
	})
}

func TestWorkThatWasNotDoneIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for want, last := range map[string]func(done func(error)){
			"refused":                              func(done func(error)) { done(errors.New("refused")) },
			"only 9 of 10 messages have a receipt": func(func(error)) {},
			"only 9 of 10 messages arrived":        func(done func(error)) { done(nil) },
		} {
			m := NewMeter(time.Second)
			err := m.Publish(t.Context(), broker(func(payload []byte, done func(error)) {
				if m.Sent.Load() == 10 {
					last(done)
					return
				}
				m.Receive(payload)
				done(nil)
			}), Plan{Size: 16, Count: 10})
			if err == nil {
				err = m.AwaitReceived(t.Context())
			}
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	})
}

func TestSendingWaitsForASlowConsumer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMeter(time.Second)
		err := m.Publish(t.Context(), broker(func(_ []byte, done func(error)) { done(nil) }), Plan{Size: 16, Count: 1000, Lead: 100})
		if err == nil || m.Sent.Load() != 100 {
			t.Errorf("%d were sent with none received (%v)", m.Sent.Load(), err)
		}
	})
}
