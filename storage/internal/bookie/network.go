package bookie

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// ID names a bookie as its node's name, a slash, and a token kept on its disk.
// A node whose disk was emptied has a new one, and does not answer for the old.
type ID string

// Node returns the name of the node that the bookie is, or was, part of.
func (id ID) Node() string {
	node, _, _ := strings.Cut(string(id), "/")
	return node
}

// Transport carries calls between nodes, as cluster.Node does.
type Transport interface {
	Handle(method string, handler func(request []byte, reply func(err error, parts ...[]byte)))
	Send(node, method string, request [][]byte, done func(reply []byte, err error))
}

const (
	addMethod      = "bookie.add"
	restoreMethod  = "bookie.restore"
	inspectMethod  = "bookie.inspect"
	readMethod     = "bookie.read"
	writableMethod = "bookie.writable"
)

// Network reaches every bookie of the region: this node's own directly, the
// others by calls. Its methods are those of Bookie.
type Network struct {
	transport Transport
	self      ID
	local     *Bookie
}

// Connect returns the network, and serves this node's bookie to it if there is one.
func Connect(transport Transport, self ID, local *Bookie) *Network {
	n := &Network{transport: transport, self: self, local: local}
	if local == nil {
		return n
	}
	serve(n, addMethod, readBatch, func(batch volume.Batch, reply replyFunc) { local.Add(batch, func(err error) { reply(err) }) })
	serve(n, restoreMethod, readBatch, func(batch volume.Batch, reply replyFunc) { local.Restore(batch, func(err error) { reply(err) }) })
	serve(n, writableMethod, (*stored.Fields).Rest, func(_ []byte, reply replyFunc) { reply(local.env.Disk.Writable()) })
	serve(n, inspectMethod, readInspection, func(q Query, reply replyFunc) {
		local.Inspect(q.Ledger, q.Fence, func(h volume.Contents, err error) { reply(err, appendContents(nil, h)) })
	})
	serve(n, readMethod, readQuery, func(q Query, reply replyFunc) {
		local.Read(q, func(entries [][]byte, err error) { reply(err, withEntries(nil, entries)...) })
	})
	return n
}

// Writable asks another node's bookie why its disk takes no messages now, if so.
func (n *Network) Writable(id ID, done func(error)) {
	n.call(id, writableMethod, [][]byte{newRequest(id)}, func(_ *stored.Fields, err error) { done(err) })
}

func (n *Network) Add(id ID, batch volume.Batch, done func(error)) {
	if id == n.self {
		n.local.Add(batch, done)
		return
	}
	n.sendBatch(id, addMethod, batch, done)
}

func (n *Network) Restore(id ID, batch volume.Batch, done func(error)) {
	if id == n.self {
		n.local.Restore(batch, done)
		return
	}
	n.sendBatch(id, restoreMethod, batch, done)
}

func (n *Network) Inspect(id ID, ledger int64, fence bool, done func(volume.Contents, error)) {
	if id == n.self {
		n.local.Inspect(ledger, fence, done)
		return
	}
	request := stored.AppendBool(stored.AppendInt(newRequest(id), ledger), fence)
	n.call(id, inspectMethod, [][]byte{request}, func(reply *stored.Fields, err error) {
		contents := readContents(reply)
		done(contents, cmp.Or(err, reply.Err()))
	})
}

func (n *Network) Read(id ID, q Query, done func([][]byte, error)) {
	if id == n.self {
		n.local.Read(q, done)
		return
	}
	n.call(id, readMethod, [][]byte{appendQuery(newRequest(id), q)}, func(reply *stored.Fields, err error) {
		entries := readEntries(reply)
		done(entries, cmp.Or(err, reply.Err()))
	})
}

func (n *Network) sendBatch(id ID, method string, batch volume.Batch, done func(error)) {
	request := withEntries(appendBatchHeader(newRequest(id), batch), batch.Entries)
	n.call(id, method, request, func(_ *stored.Fields, err error) { done(err) })
}

// A reply starts with a status: 0 for success, or else a place in this list,
// followed by the error's text. Other errors travel as the call's own.
var statuses = []error{nil, ErrFenced, volume.ErrAbsent, volume.ErrDamaged, volume.ErrFull, volume.ErrFailed}

type replyFunc = func(err error, parts ...[]byte)

func serve[Request any](n *Network, method string, read func(*stored.Fields) Request, handle func(Request, replyFunc)) {
	n.transport.Handle(method, func(data []byte, reply replyFunc) {
		fields := stored.Read(data)
		asked, request := fields.Bytes(), read(&fields)
		switch {
		case string(asked) != string(n.self):
			reply(fmt.Errorf("bookie %s is gone: its disk was replaced", asked))
		case fields.Err() != nil:
			reply(fields.Err())
		default:
			handle(request, withStatus(reply))
		}
	})
}

func withStatus(reply replyFunc) replyFunc {
	return func(err error, parts ...[]byte) {
		switch status := slices.IndexFunc(statuses, func(kind error) bool { return errors.Is(err, kind) }); {
		case status < 0:
			reply(err)
		case err != nil:
			reply(nil, []byte{byte(status)}, []byte(err.Error()))
		default:
			reply(nil, append([][]byte{{0}}, parts...)...)
		}
	}
}

func (n *Network) call(id ID, method string, request [][]byte, done func(reply *stored.Fields, err error)) {
	n.transport.Send(id.Node(), method, request, func(reply []byte, err error) {
		fields := stored.Read(reply)
		switch status := int(fields.Byte()); {
		case err != nil:
		case status >= len(statuses) || fields.Err() != nil:
			err = fmt.Errorf("node %s gave a reply that cannot be read", id.Node())
		case status != 0:
			err = remoteError{kind: statuses[status], text: fmt.Sprintf("node %s: %s", id.Node(), fields.Rest())}
		}
		done(&fields, err)
	})
}

type remoteError struct {
	kind error
	text string
}

func (e remoteError) Error() string { return e.text }
func (e remoteError) Unwrap() error { return e.kind }

// Calls between bookies are varints in the order written here. Every request
// starts with the ID of the bookie that it is meant for.

func newRequest(id ID) []byte { return stored.AppendBytes(make([]byte, 0, 128), string(id)) }

func appendBatchHeader(dst []byte, b volume.Batch) []byte {
	return stored.AppendBool(stored.AppendInts(dst, b.Ledger, b.First, b.Confirmed.Entries, b.Confirmed.Bytes), b.Urgent)
}

func readBatch(f *stored.Fields) volume.Batch {
	return volume.Batch{Ledger: f.Int(), First: f.Int(), Confirmed: readPoint(f), Urgent: f.Bool(), Entries: readEntries(f)}
}

func readInspection(f *stored.Fields) Query { return Query{Ledger: f.Int(), Fence: f.Bool()} }

func readPoint(f *stored.Fields) volume.Point { return volume.Point{Entries: f.Int(), Bytes: f.Int()} }

func appendQuery(dst []byte, q Query) []byte {
	return stored.AppendBool(stored.AppendInts(dst, q.Ledger, q.First, q.End, int64(q.MaxBytes)), q.Fence)
}

func readQuery(f *stored.Fields) Query {
	return Query{Ledger: f.Int(), First: f.Int(), End: f.Int(), MaxBytes: int(f.Int()), Fence: f.Bool()}
}

func appendContents(dst []byte, h volume.Contents) []byte {
	dst = stored.AppendBool(stored.AppendInts(dst, h.Confirmed.Entries, h.Confirmed.Bytes), h.Unchecked)
	dst = stored.AppendList(dst, h.Ranges, func(dst []byte, r volume.Range) []byte { return stored.AppendInts(dst, r.First, r.End) })
	return stored.AppendBool(dst, h.Doubtful)
}

func readContents(f *stored.Fields) volume.Contents {
	h := volume.Contents{Confirmed: readPoint(f), Unchecked: f.Bool()}
	h.Ranges = stored.ReadList(f, func() volume.Range { return volume.Range{First: f.Int(), End: f.Int()} })
	// A bookie that does not say vouches for no gap.
	h.Doubtful = len(f.Rest()) == 0 || f.Bool()
	return h
}

// withEntries returns the parts of a call that ends in entries: their number,
// each one's size, then their bytes, which are not copied.
func withEntries(head []byte, entries [][]byte) [][]byte {
	head = stored.AppendInt(head, int64(len(entries)))
	for _, entry := range entries {
		head = stored.AppendInt(head, int64(len(entry)))
	}
	return append(append(make([][]byte, 0, 1+len(entries)), head), entries...)
}

func readEntries(f *stored.Fields) [][]byte {
	sizes := make([]int, f.Count())
	for i := range sizes {
		sizes[i] = f.Count()
	}
	entries := make([][]byte, len(sizes))
	for i, size := range sizes {
		entries[i] = f.Take(size)
	}
	return entries
}
