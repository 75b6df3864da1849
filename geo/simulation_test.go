package geo

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"sort"
	"testing"
	"time"
)

const mbit = 1e6 / 8

// wan runs real senders and assemblers over a model of a link, on a clock of its own. Each direction is a bottleneck
// with a buffer that never drops, which stands for NATS's, the kernel's and the routers' together.
type wan struct {
	t      *testing.T
	random *rand.Rand
	now    time.Duration
	agenda []event

	bytesPerSecond float64
	roundTrip      time.Duration
	busyUntil      [2]time.Duration // by direction
	// loss is the part of all messages that NATS drops.
	loss float64
	// stalledUntil is when each region's processes get a processor again.
	stalledUntil [2]time.Duration
	stall        time.Duration // as each measures it
	// hops are further goroutines on the way in each direction, and say until when each waits for a processor.
	hops [2][]time.Duration
	// burst is the bytes that a shaper lets through at once after idleness.
	burst float64
	// longestQueue is the longest that a message has waited for a bottleneck.
	longestQueue time.Duration
}

type event struct {
	at time.Duration
	do func()
}

func newWAN(t *testing.T, seed uint64, bytesPerSecond float64, roundTrip time.Duration) *wan {
	return &wan{t: t, random: rand.New(rand.NewPCG(seed, 0)), now: time.Second, bytesPerSecond: bytesPerSecond, roundTrip: roundTrip}
}

func (w *wan) after(delay time.Duration, do func()) {
	i := sort.Search(len(w.agenda), func(i int) bool { return w.agenda[i].at > w.now+delay })
	w.agenda = slices.Insert(w.agenda, i, event{w.now + delay, do})
}

func (w *wan) every(interval time.Duration, do func()) {
	w.after(interval, func() {
		do()
		w.every(interval, do)
	})
}

func (w *wan) run(span time.Duration) {
	end := w.now + span
	for len(w.agenda) > 0 && w.agenda[0].at <= end {
		next := w.agenda[0]
		w.now, w.agenda = next.at, w.agenda[1:]
		next.do()
	}
	w.now = end
}

// carry takes a NATS message across, with its subjects.
func (w *wan) carry(direction, size int, arrive func()) {
	const natsHeader = 130
	w.longestQueue = max(w.longestQueue, w.busyUntil[direction]-w.now)
	saved := time.Duration(w.burst / w.bytesPerSecond * 1e9)
	w.busyUntil[direction] = max(w.busyUntil[direction], w.now-saved) + time.Duration(float64(size+natsHeader)/w.bytesPerSecond*1e9)
	if w.random.Float64() >= w.loss {
		w.after(max(w.busyUntil[direction]-w.now, 0)+w.roundTrip/2, func() {
			w.pass(w.hops[direction], func() { w.whenRunning(1-direction, arrive) })
		})
	}
}

func (w *wan) pass(hops []time.Duration, arrive func()) {
	if len(hops) == 0 {
		arrive()
		return
	}
	w.after(max(hops[0]-w.now, 0), func() { w.pass(hops[1:], arrive) })
}

// saturate has every message wait for a processor at six hops, for far longer than the nodes' timers show.
func (w *wan) saturate(longest time.Duration) {
	w.stall = longest / 8
	for direction := range 2 {
		w.hops[direction] = make([]time.Duration, 6)
		for hop := range 6 {
			w.every(longest+time.Duration(w.random.Int64N(int64(longest/4))), func() {
				w.hops[direction][hop] = w.now + time.Duration(w.random.Int64N(int64(longest)))
			})
		}
	}
}

func (w *wan) whenRunning(region int, do func()) {
	if stall := w.stalledUntil[region] - w.now; stall > 0 {
		w.after(stall, do)
	} else {
		do()
	}
}

// broker is a node's link to the other region, and the nodes at its far end.
type broker struct {
	*wan
	direction int
	sender    *sender
	// connection grows at each reset, which loses what is on its way. It is odd while there is none.
	connection  int
	pausedUntil time.Duration
	nodes       map[string]*assembler
	dead        map[string]bool
	topics      []*topic
}

func (w *wan) broker(direction int) *broker {
	b := &broker{wan: w, direction: direction, nodes: map[string]*assembler{}, dead: map[string]bool{}}
	// The far clock is its own, and gains 100 parts in a million.
	offset := time.Duration(w.random.Int64N(int64(time.Hour)))
	b.sender = testSender("us-west-1", false, func(node string, message []byte) {
		b.cross(direction, len(message), func() {
			if b.dead[node] {
				return
			}
			if b.nodes[node] == nil {
				b.nodes[node] = &assembler{memory: &assemblyMemory{limit: maxDatagram}, deliver: b.deliver}
			}
			e, body, err := parseEnvelope(message)
			must(w.t, err, b.nodes[node].addPacket(e, body, func(a ack) {
				a.arrivedAt = offset + w.now + w.now/10_000
				encoded := a.encode()
				b.cross(1-direction, len(encoded), func() {
					a, _ := parseAck(encoded)
					a.heardAt, a.stall = w.now, 2*w.stall
					b.sender.handleAck(a)
					b.step()
				})
			}))
		})
	})
	b.sender.roundTrip = w.roundTrip + time.Duration(400/w.bytesPerSecond*1e9) // of the first ping
	b.sender.connect(w.now, b.sender.connection, "", 0)
	w.every(pingInterval, func() {
		if b.sender.skipsPing() {
			return
		}
		sentAt := w.now
		b.cross(direction, 60, func() {
			b.cross(1-direction, 60, func() {
				b.sender.handlePong(sentAt)
				b.step()
			})
		})
	})
	return b
}

func (b *broker) cross(direction, size int, arrive func()) {
	if connection := b.connection; connection%2 == 0 {
		b.carry(direction, size, func() {
			if b.connection == connection {
				arrive()
			}
		})
	}
}

func (b *broker) step() {
	for b.now >= b.pausedUntil && b.connection%2 == 0 {
		pause, _ := b.sender.step(b.now)
		if pause == untilEvent {
			return
		}
		if pause > 0 {
			b.pausedUntil = b.now + min(pause, maxLinger)
			b.after(b.pausedUntil-b.now, func() { b.whenRunning(b.direction, b.step) })
		}
	}
}

func (b *broker) reset() {
	b.connection++
	b.after(4*b.roundTrip, func() {
		b.connection++
		b.sender.connect(b.now, b.sender.connection, "", 0)
		b.step()
	})
}

// topic is a flow whose datagrams say which they are.
type topic struct {
	Flow
	broker *broker
	index  int
	node   string

	sentAt         []time.Duration
	arrived, bytes int
	lastArrived    int
	losses         int
	slowest        time.Duration
}

var filler = noise(1, 4<<20)

func (b *broker) topic(tenant, node string) *topic {
	tp := &topic{broker: b, index: len(b.topics), node: node, lastArrived: -1}
	tp.Tenant, tp.OnLoss = tenant, func() { tp.losses++ }
	b.topics = append(b.topics, tp)
	return tp
}

func (tp *topic) send(size int) {
	b := tp.broker
	label := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(tp.index)), uint32(len(tp.sentAt)))
	tp.sentAt = append(tp.sentAt, b.now)
	if !b.sender.queue.add(&datagram{flow: &tp.Flow, node: tp.node, service: "offer", size: size, parts: [][]byte{label, tp.content(len(tp.sentAt)-1, size-8)}}) {
		b.t.Fatal("the queue is full")
	}
	b.after(0, b.step)
}

// content differs between neighbours, or packets of several would compress.
func (tp *topic) content(number, size int) []byte {
	return filler[(tp.index*70_001+number*131_101)%(len(filler)-size+1):][:size]
}

// backlog sends as fast as the link will take it, as a replicator does.
func (tp *topic) backlog() *topic {
	tp.OnRoom = func() {
		tp.broker.after(0, func() {
			for tp.Room() > 0 {
				tp.send(tp.Room())
			}
		})
	}
	tp.send(100) // as a probe comes first
	tp.OnRoom()
	return tp
}

// quiet sends a small message now and then.
func (tp *topic) quiet() *topic {
	tp.broker.every(2300*time.Millisecond, func() { tp.send(300) })
	return tp
}

func (b *broker) deliver(_ string, payload []byte) {
	tp, number := b.topics[binary.BigEndian.Uint32(payload)], int(binary.BigEndian.Uint32(payload[4:]))
	if number <= tp.lastArrived || !bytes.Equal(payload[8:], tp.content(number, len(payload)-8)) {
		b.t.Fatalf("datagram %d of topic %d is damaged, or came after %d", number, tp.index, tp.lastArrived)
	}
	tp.lastArrived, tp.slowest = number, max(tp.slowest, b.now-tp.sentAt[number])
	tp.arrived++
	tp.bytes += len(payload)
}

// shares runs the link, and returns the part of its bandwidth that each group of topics got.
func (w *wan) shares(span time.Duration, groups ...[]*topic) (shares []float64) {
	for _, tp := range slices.Concat(groups...) {
		tp.bytes = 0
	}
	w.run(span)
	for _, group := range groups {
		sum := 0
		for _, tp := range group {
			sum += tp.bytes
		}
		shares = append(shares, float64(sum)/span.Seconds()/w.bytesPerSecond)
	}
	return shares
}

func (w *wan) wantPrompt(topics ...*topic) {
	w.t.Helper()
	for _, tp := range topics {
		if tp.arrived == 0 || tp.arrived < len(tp.sentAt)-1 || tp.slowest > time.Second+w.roundTrip/2 {
			w.t.Errorf("%d of a quiet topic's %d messages arrived, and the slowest took %v", tp.arrived, len(tp.sentAt), tp.slowest)
		}
	}
}

func TestALinkIsFullAndItsQueueShort(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		mbits float64
		span  time.Duration
	}{{1, time.Minute}, {10, 10 * time.Second}, {50, 3 * time.Second}} {
		for _, roundTrip := range []time.Duration{time.Millisecond, 80 * time.Millisecond, 300 * time.Millisecond} {
			for _, brokers := range []int{1, 3, 5} {
				t.Run(fmt.Sprintf("%v Mbit/s, %v, %d brokers", c.mbits, roundTrip, brokers), func(t *testing.T) {
					w := newWAN(t, 1, c.mbits*mbit, roundTrip)
					var busy [2][]*topic
					var quiet []*topic
					for i := range 2 * brokers {
						b := w.broker(i % 2)
						quiet = append(quiet, b.topic("a", "x").quiet(), b.topic("", "y").quiet())
						w.after(2500*time.Millisecond+time.Duration(i)*200*time.Millisecond, func() {
							busy[i%2] = append(busy[i%2], b.topic("a", "x").backlog())
						})
					}
					w.run(7 * time.Second)
					shares := w.shares(c.span, busy[0], busy[1])
					slowest := slices.MaxFunc(quiet, func(a, b *topic) int { return cmp.Compare(a.slowest, b.slowest) }).slowest
					t.Logf("%.3f of the link each way, a queue of up to %v, and quiet messages within %v", shares, w.longestQueue, slowest)
					if slices.Min(shares) <= 0.9 || w.longestQueue > time.Second {
						t.Error("the link is idle, or its queue too long")
					}
					w.wantPrompt(quiet...)
				})
			}
		}
	}
}

func TestAFastLinkIsSoonFull(t *testing.T) {
	t.Parallel()
	w := newWAN(t, 1, 1000*mbit, 80*time.Millisecond)
	b := w.broker(0)
	busy := []*topic{b.topic("a", "x").backlog()}
	w.run(5 * w.roundTrip)
	if share := w.shares(300*time.Millisecond, busy)[0]; share < 0.9 {
		t.Errorf("%.2f of it is used", share)
	}
	b.reset()
	w.run(9 * w.roundTrip) // of which four are to connect
	if share := w.shares(300*time.Millisecond, busy)[0]; share < 0.9 {
		t.Errorf("%.2f of it is used after a reset", share)
	}
}

// lostTime runs a link for a while, and returns for how much of that it might as well have been idle.
func (w *wan) lostTime(span time.Duration, tp *topic) time.Duration {
	return time.Duration((1 - w.shares(span, []*topic{tp})[0]) * float64(span))
}

func TestANewConnectionSoonFindsTheRateAndTheNextRemembersIt(t *testing.T) {
	t.Parallel()
	for _, mbits := range []float64{1, 2, 10, 100, 400} {
		w := newWAN(t, 1, mbits*mbit, 80*time.Millisecond)
		b := w.broker(0)
		tp := b.topic("a", "x").backlog()
		cold := w.lostTime(1500*time.Millisecond, tp)
		b.reset()
		w.run(4 * w.roundTrip)
		w.longestQueue = 0
		again := w.lostTime(1500*time.Millisecond, tp)
		t.Logf("at %v Mbit/s, the start takes %v, and a reset %v with a queue of up to %v", mbits, cold, again, w.longestQueue)
		if cold > 5*w.roundTrip || again > 7*w.roundTrip/2 || w.longestQueue > 300*time.Millisecond {
			t.Error("that is too long")
		}
	}
}

func TestTheRateIsForgottenIfAResetBringsASlowerLink(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		mbits     float64
		roundTrip time.Duration
	}{{2, 80 * time.Millisecond}, {20, 120 * time.Millisecond}, {20, 40 * time.Millisecond}, {20, 80 * time.Millisecond}} {
		w := newWAN(t, 1, 400*mbit, 80*time.Millisecond)
		b := w.broker(0)
		b.topic("a", "x").backlog()
		w.run(time.Second)
		b.reset()
		w.bytesPerSecond, w.roundTrip, b.sender.roundTrip, w.longestQueue = c.mbits*mbit, c.roundTrip, c.roundTrip, 0
		w.run(5 * time.Second)
		if w.longestQueue > time.Second {
			t.Errorf("at %v Mbit/s and %v, the queue reached %v", c.mbits, c.roundTrip, w.longestQueue)
		}
	}
}

// With nothing to send again, the first packet is small, and takes too little time to tell two fast links apart.
func TestAnIdleLinksRateIsResumedNoFurtherThanItsFirstPacketWarrants(t *testing.T) {
	t.Parallel()
	for _, mbits := range []float64{12, 20, 50} {
		w := newWAN(t, 1, 1000*mbit, 80*time.Millisecond)
		b := w.broker(0)
		for range 8 {
			b.topic("a", "x").send(4e6)
		}
		w.run(2 * time.Second)
		b.reset()
		w.bytesPerSecond, w.longestQueue = mbits*mbit, 0
		w.run(time.Second)
		b.topic("a", "x").backlog()
		w.run(5 * time.Second)
		if w.longestQueue > time.Second {
			t.Errorf("at %v Mbit/s, the queue reached %v", mbits, w.longestQueue)
		}
	}
}

func TestABurstAfterIdlenessCrossesInOneTrip(t *testing.T) {
	t.Parallel()
	w := newWAN(t, 1, 1000*mbit, 80*time.Millisecond)
	b := w.broker(0)
	b.topic("a", "x").quiet()
	for burst := range 4 {
		tp := b.topic("a", "x")
		tp.send(2e6)
		w.run(time.Minute)
		if burst > 0 && (tp.arrived != 1 || tp.slowest > w.roundTrip) {
			t.Errorf("burst %d took %v", burst, tp.slowest)
		}
	}
}

func TestAShaperThatAllowsBurstsIsNotTakenForAFastLink(t *testing.T) {
	t.Parallel()
	for _, mbits := range []float64{1, 10} {
		w := newWAN(t, 1, mbits*mbit, 80*time.Millisecond)
		w.burst = w.bytesPerSecond / 10
		b := w.broker(0)
		busy, quiet := []*topic{b.topic("a", "x").backlog()}, b.topic("a", "x").quiet()
		share := w.shares(20*time.Second, busy)[0]
		t.Logf("at %v Mbit/s, %.2f is used, with a queue of up to %v", mbits, share, w.longestQueue)
		if share < 0.9 || w.longestQueue > 2*time.Second {
			t.Error("the link is idle, or its queue too long")
		}
		w.wantPrompt(quiet)
	}
}

// The hops alone delay a message by up to six times the longest wait.
func TestSaturatedMachinesAreNotThrottled(t *testing.T) {
	t.Parallel()
	for _, longest := range []time.Duration{100 * time.Millisecond, 300 * time.Millisecond, 600 * time.Millisecond} {
		for seed := range uint64(3) {
			w := newWAN(t, seed, 1000*mbit, 80*time.Millisecond)
			tp, offered := w.broker(0).topic("a", "x"), 0
			w.every(20*time.Millisecond, func() {
				for offered += 20e3; offered > 0 && tp.Room() > 0; {
					size := max(min(offered, 1<<20), 8)
					tp.send(size)
					offered -= size
				}
			})
			w.run(time.Second)
			w.saturate(longest)
			backlog := 0
			w.every(100*time.Millisecond, func() { backlog = max(backlog, offered+int(tp.queuedBytes.Load())) })
			w.run(20 * time.Second)
			t.Logf("with waits of up to %v, the backlog reached %d ms", longest, backlog/1000)
			if backlog > 1e6 {
				t.Error("that is over a second")
			}
		}
	}
}

func TestSaturatedMachinesStillSeeASlowLink(t *testing.T) {
	t.Parallel()
	for seed := range uint64(6) {
		longest := time.Duration(100+seed%2*200) * time.Millisecond
		w := newWAN(t, seed, 2*mbit, 80*time.Millisecond)
		w.saturate(longest)
		busy := []*topic{w.broker(0).topic("a", "x").backlog()}
		w.run(10 * time.Second)
		share := w.shares(time.Minute, busy)[0]
		t.Logf("with waits of up to %v, %.2f is used, with a queue of up to %v", longest, share, w.longestQueue)
		if share < 0.8 || w.longestQueue > silenceLimit {
			t.Error("the link is idle, or its queue too long")
		}
	}
}

func TestABusyMachineIsNotTakenForASlowLink(t *testing.T) {
	t.Parallel()
	for stall, want := range map[time.Duration]float64{150 * time.Millisecond: 0.9, 400 * time.Millisecond: 0.8} {
		w := newWAN(t, 1, 50*mbit, 80*time.Millisecond)
		busy := []*topic{w.broker(0).topic("a", "x").backlog()}
		w.stall = stall / 2
		for region := range 2 {
			w.every(stall+time.Duration(region)*stall/7, func() { w.stalledUntil[region] = w.now + time.Duration(w.random.Int64N(int64(stall))) })
		}
		w.run(5 * time.Second)
		if share := w.shares(10*time.Second, busy)[0]; share < want {
			t.Errorf("with stalls of up to %v for half of the time, %.2f of the link is used", stall, share)
		}
	}
}

func TestTenantsTopicsAndBrokersShareALink(t *testing.T) {
	t.Parallel()
	w := newWAN(t, 1, 10*mbit, 80*time.Millisecond)
	b, late := w.broker(0), w.broker(0)
	late.topic("", "node-0").send(100) // as the catalog is compared when a link comes up
	w.run(time.Second)
	var many []*topic
	for i := range 300 {
		many = append(many, b.topic("large", fmt.Sprint("node-", i%3)).backlog())
	}
	small := []*topic{b.topic("small", "node-0").backlog(), b.topic("small", "node-1").backlog()}
	quiet := []*topic{b.topic("large", "node-0").quiet(), b.topic("other", "node-1").quiet(), late.topic("other", "node-2").quiet()}
	w.run(5 * time.Second)
	shares := w.shares(20*time.Second, many, small[:1], small[1:])
	if shares[0] < 0.44 || shares[1] < 0.22 || shares[2] < 0.22 {
		t.Errorf("one tenant got %.2f, and the two topics of another %.2f", shares[0], shares[1:])
	}
	if slices.ContainsFunc(many, func(tp *topic) bool { return tp.bytes == 0 }) {
		t.Error("a topic got nothing")
	}
	w.wantPrompt(quiet...)

	newcomer := []*topic{late.topic("small", "node-0").backlog()}
	w.run(45 * time.Second)
	if shares := w.shares(10*time.Second, slices.Concat(many, small), newcomer); slices.Max(shares) > 2*slices.Min(shares) {
		t.Errorf("two brokers got %.2f", shares)
	}
}

func TestSmallMessagesGatherWhileTheyWaitForALink(t *testing.T) {
	t.Parallel()
	for mbits, gather := range map[float64]bool{4: true, 100: false} {
		w := newWAN(t, 1, mbits*mbit, 80*time.Millisecond)
		b, messages, unsent := w.broker(0), 0, 0
		for i := range 200 {
			// Each datagram has 200 bytes of headers, without which 4 Mbit/s would be twice enough.
			tp, waiting := b.topic("a", "x"), 0
			send := func() {
				if waiting > 0 && tp.Room() > 0 {
					tp.send(200 + 100*waiting)
					unsent, waiting = unsent-waiting, 0
				}
			}
			tp.OnRoom = func() { w.after(0, send) }
			w.after(time.Duration(i)*400*time.Microsecond, func() {
				w.every(80*time.Millisecond, func() {
					messages, unsent, waiting = messages+1, unsent+1, waiting+1
					send()
				})
			})
		}
		w.run(8 * time.Second)
		datagrams, slowest := 0, time.Duration(0)
		for _, tp := range b.topics {
			datagrams, slowest = datagrams+len(tp.sentAt), max(slowest, tp.slowest)
		}
		if gathered := datagrams < messages*3/4; gathered != gather || slowest > time.Second || unsent > 1000 {
			t.Errorf("at %v Mbit/s, %d messages took %d datagrams and up to %v, and %d are unsent", mbits, messages, datagrams, slowest, unsent)
		}
	}
}

func TestControlOvertakesDataButDoesNotStopIt(t *testing.T) {
	t.Parallel()
	w := newWAN(t, 1, 2*mbit, 80*time.Millisecond)
	b := w.broker(0)
	shares := w.shares(30*time.Second, []*topic{b.topic("", "x").backlog()}, []*topic{b.topic("a", "x").backlog()})
	if shares[0] < 0.65 || shares[1] < 0.2 {
		t.Errorf("control and data got %.2f", shares)
	}
}

func TestALargeMessageResumesAfterEachReset(t *testing.T) {
	t.Parallel()
	w := newWAN(t, 1, 2*mbit, 80*time.Millisecond)
	b := w.broker(0)
	w.every(3*time.Second, b.reset)
	large := b.topic("a", "x")
	large.send(4e6)
	w.run(21 * time.Second) // it takes 16 s with no reset, and 2 s to connect six times
	if large.arrived != 1 || large.losses > 0 || large.Pending() > 0 {
		t.Errorf("it arrived %d times, and was given up %d times", large.arrived, large.losses)
	}
}

func TestTheWindowFollowsTheLink(t *testing.T) {
	t.Parallel()
	w := newWAN(t, 1, 10*mbit, 80*time.Millisecond)
	busy := []*topic{w.broker(0).topic("a", "x").backlog()}
	for _, change := range []func(){
		func() { w.bytesPerSecond = mbit },
		func() { w.bytesPerSecond = 10 * mbit },
		func() { w.roundTrip = 600 * time.Millisecond },
	} {
		w.run(3 * time.Second)
		change()
		w.run(time.Minute)
		w.longestQueue = 0
		if share := w.shares(10*time.Second, busy)[0]; share < 0.9 || w.longestQueue > 500*time.Millisecond || busy[0].losses > 0 {
			t.Errorf("at %v Mbit/s and %v, %.2f is used, with a queue of %v and %d losses", w.bytesPerSecond/mbit, w.roundTrip, share, w.longestQueue, busy[0].losses)
		}
	}
}

func TestALimitCapsALink(t *testing.T) {
	t.Parallel()
	w := newWAN(t, 1, 10*mbit, 80*time.Millisecond)
	b := w.broker(0)
	b.sender.window.limit = 2 * mbit
	busy, quiet := []*topic{b.topic("a", "x").backlog()}, b.topic("a", "x").quiet()
	w.run(2 * time.Second)
	if share := w.shares(30*time.Second, busy)[0]; share < 0.18 || share > 0.2 {
		t.Errorf("%.3f of the link is used, want a fifth", share)
	}
	w.wantPrompt(quiet)
}

func TestADeadNodeIsGivenUpAndHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	w := newWAN(t, 1, 10*mbit, 80*time.Millisecond)
	b := w.broker(0)
	lost, quiet := b.topic("a", "x").backlog(), b.topic("a", "y").quiet()
	w.run(time.Second)
	b.dead["x"] = true
	w.run(10 * time.Second)
	w.wantPrompt(quiet)
	before := lost.arrived
	b.dead["x"], b.nodes["x"] = false, nil
	w.run(5 * time.Second)
	if lost.losses == 0 || lost.arrived == before {
		t.Errorf("%d losses were told, and %d datagrams arrived after the node's restart", lost.losses, lost.arrived-before)
	}
}

// The check for damage, repeats and order is in deliver.
func TestEveryDatagramArrivesOrIsReportedLost(t *testing.T) {
	t.Parallel()
	for seed := range uint64(40) {
		w := newWAN(t, seed, float64(1+seed)*mbit, time.Duration(1+seed*7)*time.Millisecond)
		b := w.broker(0)
		for i := range 6 {
			b.topic([]string{"", "a", "b"}[i%3], fmt.Sprint("node-", i%2))
		}
		for range 150 {
			switch luck := w.random.IntN(100); {
			case luck < 3 && b.connection%2 == 0:
				b.reset()
			case luck < 8:
				w.loss = float64(w.random.IntN(3)) / 10
			case luck < 11:
				b.dead["node-1"] = !b.dead["node-1"]
			default:
				b.topics[w.random.IntN(6)].send(8 + w.random.IntN(1<<w.random.IntN(18)))
			}
			w.run(time.Duration(w.random.Int64N(int64(300 * time.Millisecond))))
		}
		w.loss, b.dead["node-1"] = 0, false
		w.run(time.Minute)
		for _, tp := range b.topics {
			if tp.Pending() != 0 || tp.arrived+tp.losses < len(tp.sentAt) {
				t.Fatalf("seed %d: of %d datagrams, %d arrived, %d were reported lost and %d are pending", seed, len(tp.sentAt), tp.arrived, tp.losses, tp.Pending())
			}
		}
	}
}
