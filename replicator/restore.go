package replicator

import (
	"context"

	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// A region that has lost its copy of an entry asks the others for it by origin and number.

// ReadForRestore returns, in order, some of an origin's entries from one number to another, for a region that has
// lost them. That region is given no more than replication would give it.
func (t *Topic) ReadForRestore(ctx context.Context, region string, origin storage.Origin, first, last uint64) (held []storage.Entry, err error) {
	t.mu.Lock()
	_, peer := t.senders[region]
	t.mu.Unlock()
	if first == 0 || origin.Region != region && (!peer || !t.log.Replication.ShouldReplicate(region, origin)) {
		return nil, nil
	}
	reused := t.log.Origins.OriginState().Reused
	_, end := t.log.Bounds()
	for next := t.log.Sequences.IndexAfter(origin, first-1); next < end && len(held) == 0 && first <= last; next = max(next, t.log.Sequences.IndexAfter(origin, first-1)) {
		entries, err := t.log.Read(ctx, next, maxRequestEntries, maxRequestData)
		if err != nil {
			lostEnd, lost := t.log.Losses.LostRun(ctx, next)
			next = lostEnd
			if !lost {
				return nil, err
			}
			continue
		}
		if len(entries) == 0 {
			break
		}
		for _, e := range entries {
			next = e.Index + 1
			if e.Origin != origin || e.Sequence < first {
				continue
			}
			first = e.Sequence + 1
			if e.Sequence > last || e.Kind == storage.Gap || e.Kind == storage.Placeholder && meantFor(&e, region) || reused.Covers(&e) {
				continue
			}
			e.ForPeers()
			if !meantFor(&e, region) {
				e = placeholderOf(&e)
			}
			held = append(held, storage.Entry{
				Origin: origin, Kind: e.Kind, Sequence: e.Sequence, Time: e.Time, Count: e.Count, ReplicateTo: e.ReplicateTo, Data: e.Data,
				Stamp: e.Stamp, Seen: e.Seen, Producer: e.Producer, ProducerFirst: e.ProducerFirst, ProducerLast: e.ProducerLast,
				Resent: e.Resent, ExplicitIDs: e.ExplicitIDs,
			})
		}
	}
	if t.hooks.Schemas != nil {
		t.hooks.Schemas.Outgoing(held)
	}
	return held, nil
}

// PrepareRestored turns what ReadForRestore returned in another region into the entries that this log had. It leaves
// out any that is invalid.
func (t *Topic) PrepareRestored(held []storage.Entry, origin storage.Origin) (adopted []storage.Entry) {
	region, reused := t.log.Origin().Region, t.log.Origins.OriginState().Reused
	for _, e := range held {
		if e.Origin != origin || e.Local || e.Kind == storage.Gap || e.Kind > storage.ControlEntry || reused.Covers(&e) {
			continue
		}
		if e.Kind == storage.Message {
			var err error
			if origin.Region == region {
				e.Data, err = wire.WithoutReplicated(e.Data)
			} else {
				e.Data, err = wire.AppendReplicated(nil, e.Data, origin.Region)
			}
			if err != nil {
				continue
			}
			e.Due = wire.DeliverAt(e.Data)
		}
		if t.service.regionVersion() < version.V2 {
			e.Stamp, e.Seen, e.Producer, e.Resent, e.ExplicitIDs = 0, nil, "", false, false
		}
		adopted = append(adopted, e)
	}
	return adopted
}

// Suspend has no entries sent to any peer, for the given reason, until it is called with nil.
func (t *Topic) Suspend(reason error) { t.suspended.Store(&reason) }

func (t *Topic) suspension() error { return *t.suspended.Load() }

// readEntries carries out a readRequest. An entry that cannot be read holds up only a stream that has yet to send it.
func (t *Topic) readEntries(ctx context.Context, e readRequest, maxEntries, maxBytes int) ([]storage.Entry, error) {
	if err := t.suspension(); err != nil {
		return nil, err
	}
	entries, err := t.log.Read(ctx, e.from, maxEntries, maxBytes)
	if err != nil {
		if next := t.log.Sequences.IndexAfter(e.originStream.origin, e.sent.sequence); next > e.from {
			return t.log.Read(ctx, next, maxEntries, maxBytes)
		}
	}
	return entries, err
}
