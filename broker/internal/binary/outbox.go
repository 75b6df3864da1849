package binary

import (
	"bufio"
	"errors"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// With maxQueued bytes unwritten, consumers get nothing more. It is less while the node is short of memory.
	maxQueued = 2 << 20
	// With maxReplies bytes of other frames unwritten, commands are not read.
	maxReplies = 4 << 20
	// A message below copyBelow is cheaper to copy than to give a vector of its own.
	copyBelow = 512
	// A message below sharedBelow may be part of a larger read, all of which it keeps in memory.
	// So it too is copied, once the write ahead of it has taken longer than blockedAfter.
	sharedBelow, blockedAfter = 128 << 10, 20 * time.Millisecond
	// A blocked write tells of its progress this often.
	progressEvery = 200 * time.Millisecond
)

// writeBatch is what goes out in one vectored write.
type writeBatch struct {
	frames  []byte
	splices []splice
	vectors net.Buffers
	size    int
	copying bool // the write ahead of it is blocked
	replies int  // the part of size that is not deliveries
}

// splice is a message that belongs at an offset of frames.
type splice struct {
	at      int
	message []byte
}

// Batches are pooled so that an idle connection holds none.
var writeBatchPool = sync.Pool{New: func() any { return new(writeBatch) }}

func (b *writeBatch) gather() net.Buffers {
	from := 0
	for _, s := range b.splices {
		b.vectors, from = append(b.vectors, b.frames[from:s.at], s.message), s.at
	}
	if from < len(b.frames) {
		b.vectors = append(b.vectors, b.frames[from:])
	}
	return b.vectors
}

func (b *writeBatch) recycle() {
	clear(b.splices)
	clear(b.vectors)
	*b = writeBatch{frames: b.frames[:0], splices: b.splices[:0], vectors: b.vectors[:0]}
	writeBatchPool.Put(b)
}

// outbox queues a connection's frames. Queuing never blocks, and whatever
// gathers during one write goes out in the next.
type outbox struct {
	socket  net.Conn
	timeout time.Duration // without any progress
	sent    atomic.Int64  // bytes
	writing sync.Mutex    // held while frames are written, by run or by an upstream

	mu       sync.Mutex
	work     sync.Cond // for the writer
	drain    sync.Cond // for those in awaitRoom
	next     *writeBatch
	queued   int // bytes in next and in the write under way
	replies  int
	waiting  []drainListener
	finished bool      // it takes no more frames
	began    time.Time // the last write
	credit
}

// drainListener wants to know when an outbox that turned it away has room again.
type drainListener interface{ drained() }

func newOutbox(socket net.Conn, timeout time.Duration, pool *creditPool) *outbox {
	o := &outbox{socket: socket, timeout: timeout, credit: credit{pool: pool, capacity: baseCapacity}}
	o.work.L, o.drain.L = &o.mu, &o.mu
	return o
}

// currentBatch returns the batch to add to. o.mu is held.
func (o *outbox) currentBatch() *writeBatch {
	if o.next == nil {
		// A pooled batch may have grown far beyond what this outbox would be allowed.
		if o.pool.perOutboxLimit.Load() >= maxQueued/4 {
			o.next = writeBatchPool.Get().(*writeBatch)
		} else {
			o.next = new(writeBatch)
		}
		o.work.Signal()
	}
	return o.next
}

func (o *outbox) reply(encode func(dst []byte) []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.finished {
		return
	}
	b := o.currentBatch()
	before := len(b.frames)
	b.frames = encode(b.frames)
	size := len(b.frames) - before
	b.size, b.replies = b.size+size, b.replies+size
	o.queued, o.replies = o.queued+size, o.replies+size
}

// send queues any command but MESSAGE.
func (o *outbox) send(kind pb.Kind, body proto.Message) {
	o.reply(func(dst []byte) []byte { return wire.AppendFrame(dst, kind, body, nil) })
}

// deliver queues a message, which must not change afterwards. If there is no
// room it reports false, and tells waiter when there is.
func (o *outbox) deliver(d *wire.Delivery, message []byte, waiter drainListener) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.finished {
		return false
	}
	if o.queued+len(message) > o.capacity && !o.growCapacity(len(message), waiter) {
		return false
	}
	b := o.currentBatch()
	before := len(b.frames)
	b.frames = d.Append(b.frames, len(message))
	size := len(b.frames) - before + len(message)
	if len(message) < copyBelow || b.copying && len(message) < sharedBelow {
		b.frames = append(b.frames, message...)
	} else {
		b.splices = append(b.splices, splice{len(b.frames), message})
		if len(b.splices)%8 == 0 && o.queued > b.size {
			b.copying = time.Since(o.began) > blockedAfter
		}
	}
	b.size += size
	o.queued += size
	return true
}

// awaitRoom blocks while the client is asking faster than it reads the answers.
func (o *outbox) awaitRoom() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for !o.finished && !o.roomForReplies() {
		o.drain.Wait()
	}
}

// finish makes run return once it has written what is queued.
func (o *outbox) finish() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.finished = true
	o.work.Signal()
	o.drain.Broadcast()
}

// run writes until the outbox is finished or the socket fails.
func (o *outbox) run() error {
	defer o.releaseAllCredit()
	defer o.finish()
	for b := o.take(); b != nil; b = o.take() {
		if err := o.write(b.gather()); err != nil {
			return err
		}
		waiters, spare := o.written(b)
		b.recycle()
		o.pool.release(spare)
		for _, waiter := range waiters {
			waiter.drained()
		}
	}
	return nil
}

func (o *outbox) take() *writeBatch {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.next == nil && !o.finished {
		o.work.Wait()
	}
	b := o.next
	o.next, o.began = nil, time.Now()
	return b
}

// write gives a slow client all the time it needs, as long as it takes some bytes.
func (o *outbox) write(vectors net.Buffers) error {
	o.writing.Lock()
	defer o.writing.Unlock()
	switch o.socket.(type) {
	case tlsSocket, *relayedConn: // the port between nodes may have TLS too
		return o.writeRecords(vectors)
	}
	for now, moved := o.began, o.began; ; {
		if err := o.socket.SetWriteDeadline(now.Add(progressEvery)); err != nil {
			return err
		}
		n, err := vectors.WriteTo(o.socket)
		o.sent.Add(n)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		now = time.Now()
		if n > 0 {
			moved = now
		} else if now.Sub(moved) >= o.timeout+progressEvery {
			return err
		}
	}
}

// recordBuffers each fill one TLS record. They are pooled so that an idle connection holds none.
var recordBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 16<<10) }}

// writeRecords is write for TLS, which has no vectored write, and would give each vector a record and a system call.
func (o *outbox) writeRecords(vectors net.Buffers) error {
	records := recordBuffers.Get().(*bufio.Writer)
	defer recordBuffers.Put(records)
	defer records.Reset(nil)
	records.Reset(pieceWriter{o})
	if _, err := vectors.WriteTo(records); err != nil {
		return err
	}
	return records.Flush()
}

// pieceWriter gives each piece the whole timeout, since TLS cannot go on after a deadline has passed.
type pieceWriter struct{ *outbox }

func (w pieceWriter) Write(data []byte) (int, error) {
	for piece := range slices.Chunk(data, 64<<10) {
		if err := w.socket.SetWriteDeadline(time.Now().Add(w.timeout)); err != nil {
			return 0, err
		}
		if _, err := w.socket.Write(piece); err != nil {
			return 0, err
		}
		w.sent.Add(int64(len(piece)))
	}
	return len(data), nil
}

func (o *outbox) written(b *writeBatch) (waiters []drainListener, spare int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queued -= b.size
	o.replies -= b.replies
	o.drain.Broadcast()
	if o.queued < int(o.pool.perOutboxLimit.Load()) {
		waiters, o.waiting = o.waiting, nil
	}
	return waiters, o.shrinkCapacity()
}

const (
	// baseCapacity is what an outbox may hold without credit, so that small messages always get through.
	baseCapacity = 16 << 10
	// An outbox takes credit in steps, so that a message seldom needs the node's lock.
	creditStep = 128 << 10
	// A request of up to smallCredit skips the queue, and the last eighth of the pool is reserved for such requests.
	smallCredit = 256 << 10
	// grantTTLTicks is how long an outbox may keep a grant that it does not use.
	grantTTLTicks = 6
)

// creditPool bounds the bytes that all of a node's outboxes hold beyond their baseCapacity.
type creditPool struct {
	limit int
	// perOutboxLimit is the size above which an outbox gets no more credit. It shrinks as the pool fills, so that some
	// is left for the last outbox to ask.
	perOutboxLimit atomic.Int64

	mu    sync.Mutex
	used  int
	queue []creditRequest
}

// creditRequest is an outbox's queued request for enough credit for one message.
type creditRequest struct {
	outbox *outbox
	size   int
}

func newCreditPool(limit int) *creditPool {
	p := &creditPool{limit: limit}
	p.updateAllowance()
	return p
}

func (p *creditPool) size() int { return memory.Scaled(p.limit) }

func (p *creditPool) updateAllowance() {
	parts := 32
	if len(p.queue) > 0 {
		parts = 128
	}
	p.perOutboxLimit.Store(int64(min(max((p.size()-p.used)/parts, baseCapacity), maxQueued)))
}

// capped limits a request to half the pool, so that it is granted eventually.
func (p *creditPool) capped(size int) int { return min(size, p.limit/2) }

// fitsLarge counts a request as at most half the pool. Under memory pressure the pool shrinks, and a large message
// would otherwise never fit.
func (p *creditPool) fitsLarge(size int) bool { return p.used+min(size, p.size()/2) <= p.size()/8*7 }

// tryAcquire takes credit without waiting. If there is none, it queues orElse, unless that is the zero value.
func (p *creditPool) tryAcquire(size int, orElse creditRequest) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.updateAllowance()
	if size <= smallCredit && p.used+size <= p.size() || len(p.queue) == 0 && p.fitsLarge(size) {
		p.used += size
		return true
	}
	if orElse.outbox != nil {
		p.queue = append(p.queue, orElse)
	}
	return false
}

// release returns credit. It calls into the outboxes whose requests now fit, so no outbox's lock may be held.
func (p *creditPool) release(size int) {
	if size > 0 {
		p.grantQueued(size)
	}
}

// grantQueued takes back some credit, and grants the queued requests that now fit.
func (p *creditPool) grantQueued(returned int) {
	p.mu.Lock()
	p.used -= returned
	served := 0
	for ; served < len(p.queue) && p.fitsLarge(p.queue[served].size); served++ {
		p.used += p.queue[served].size
	}
	granted := p.queue[:served]
	p.queue = p.queue[served:]
	p.updateAllowance()
	p.mu.Unlock()
	for _, c := range granted {
		c.outbox.grant(c.size)
	}
	clear(granted)
}

// state returns the credit that is out, and whether there is too little left to serve clients well.
func (p *creditPool) state() (used int, scarce bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.used, len(p.queue) > 0 || p.used > p.size()/8*7
}

// credit is one outbox's account with the pool. outbox.mu guards it.
type credit struct {
	pool     *creditPool
	capacity int // baseCapacity and the credit taken

	creditWaiters  []drainListener // the outbox has a request queued if there are any
	granted        int             // reserved for the message of one of those waiters
	grantTicksLeft int             // until an unused grant returns to the pool

	writePendingAtLastTick bool
	sentAtLastTick         int64
}

// growCapacity makes room for a message, or sees that waiter is told when to try again. o.mu is held.
func (o *outbox) growCapacity(size int, waiter drainListener) bool {
	allowance := int(o.pool.perOutboxLimit.Load())
	if o.queued >= allowance {
		o.waiting = append(o.waiting, waiter)
		return false
	}
	size = o.pool.capped(size)
	if o.granted >= size && (size > smallCredit || o.granted <= smallCredit) {
		o.capacity, o.granted = o.capacity+o.granted, 0
		return true
	}
	// A small message has a chance as soon as this outbox has written what it has.
	canWait := o.queued > 0 && size <= smallCredit
	var request creditRequest
	if !canWait && len(o.creditWaiters) == 0 {
		request = creditRequest{o, size}
	}
	switch want := o.pool.capped(max(o.queued+size-o.capacity, min(creditStep, allowance))); {
	case o.pool.tryAcquire(want, request):
		o.capacity += want
		return true
	case canWait:
		o.waiting = append(o.waiting, waiter)
	default:
		o.creditWaiters = append(o.creditWaiters, waiter)
	}
	return false
}

// roomForReplies reports whether the outbox can take more answers, with credit if need be. o.mu is held.
func (o *outbox) roomForReplies() bool {
	switch {
	case o.replies < baseCapacity:
		return true
	case o.replies >= maxReplies:
		return false
	case o.queued < o.capacity:
		return true
	}
	want := o.queued - o.capacity + creditStep
	if !o.pool.tryAcquire(want, creditRequest{}) {
		return false
	}
	o.capacity += want
	return true
}

// shrinkCapacity returns the credit that the outbox no longer needs, for the pool. o.mu is held.
func (o *outbox) shrinkCapacity() (spare int) {
	spare = max(0, o.capacity-max(o.queued, baseCapacity))
	o.capacity, o.writePendingAtLastTick = o.capacity-spare, false
	return spare
}

func (o *outbox) grant(size int) {
	o.mu.Lock()
	waiters, finished := o.creditWaiters, o.finished
	o.creditWaiters = nil
	if !finished {
		o.granted, o.grantTicksLeft = o.granted+size, grantTTLTicks
	}
	o.mu.Unlock()
	if finished {
		o.pool.release(size)
		return
	}
	for _, waiter := range waiters {
		waiter.drained()
	}
}

// releaseAllCredit gives all credit back, once the outbox is finished and nothing more is written.
func (o *outbox) releaseAllCredit() {
	o.mu.Lock()
	o.next, o.queued, o.replies = nil, 0, 0
	all := o.shrinkCapacity() + o.granted
	o.granted = 0
	o.mu.Unlock()
	o.pool.release(all)
}

// tick expires an unused grant. It returns the credit that the outbox holds, and how many more ticks it needs to drain
// at its pace since the last tick, or zero if that is not known.
func (o *outbox) tick() (held, ticks int) {
	o.mu.Lock()
	unused, sent := 0, o.sent.Load()
	o.grantTicksLeft--
	if o.grantTicksLeft == 0 {
		unused, o.granted = o.granted, 0
	}
	held = o.capacity - baseCapacity
	if held > 0 && o.writePendingAtLastTick {
		ticks = o.queued / int(max(sent-o.sentAtLastTick, 1))
	}
	o.writePendingAtLastTick, o.sentAtLastTick = held > 0, sent
	o.mu.Unlock()
	o.pool.release(unused)
	return held, ticks
}
