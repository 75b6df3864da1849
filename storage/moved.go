package storage

import (
	"context"
	"time"
)

// These forward to the parts of Log until their callers have been changed.

func (l *Log) AttachProducer(name string, limit int, now time.Time) error {
	return l.Producers.Attach(name, limit, now)
}

func (l *Log) AwaitProducer(ctx context.Context, name string) error {
	return l.Producers.Await(ctx, name)
}

func (l *Log) AwaitsSubscription(now time.Time) bool { return l.Trimmer.AwaitsSubscription(now) }

func (l *Log) ClearNotices(ctx context.Context, seen []string) error {
	return l.Losses.ClearNotices(ctx, seen)
}

func (l *Log) CompactedInfo() (CompactedInfo, bool) { return l.Compactor.Info() }

func (l *Log) Compare(ctx context.Context, e *Entry, digests []Digest, by SequenceIDSource) Comparison {
	return l.Duplicates.Compare(ctx, e, digests, by)
}

func (l *Log) ConfirmOrigin(ctx context.Context) error { return l.Origins.Confirm(ctx) }

func (l *Log) DetachProducer(name string, finished bool) { l.Producers.Detach(name, finished) }

func (l *Log) DropCompacted() error { return l.Compactor.Drop() }

func (l *Log) End() Point { return l.Replication.End() }

func (l *Log) Evictions() Evictions { return l.Trimmer.Evictions() }

func (l *Log) ExtendUnchecked(ctx context.Context) error { return l.Origins.ExtendUnchecked(ctx) }

func (l *Log) FindNumber(origin Origin, number uint64) Location {
	return l.Sequences.FindNumber(origin, number)
}

func (l *Log) FirstUnreplicated() int64 { return l.Replication.FirstUnreplicated() }

func (l *Log) GapEnds() Marks { return l.Sequences.GapEnds() }

func (l *Log) GiveUp(ctx context.Context, listed Loss) (Loss, error) {
	return l.Losses.GiveUp(ctx, listed)
}

func (l *Log) GlobalPositionOf(index int64) GlobalPosition {
	return l.Sequences.GlobalPositionOf(index)
}

func (l *Log) HeldByPeers() Marks { return l.Replication.HeldByPeers() }

func (l *Log) HighestSequenceIDs(ctx context.Context) map[string]int64 {
	return l.Producers.HighestSequenceIDs(ctx)
}

func (l *Log) Holdings() *Holdings { return l.Trimmer.Holdings() }

func (l *Log) IndexAfter(origin Origin, number uint64) int64 {
	return l.Sequences.IndexAfter(origin, number)
}

func (l *Log) KeepUncompacted(keep bool) { l.Compactor.KeepUncompacted(keep) }

func (l *Log) KeepsUnsettled() bool { return l.Compactor.KeepsUnsettled() }

func (l *Log) KeptForCompaction(now time.Time) (below int64) {
	return l.Compactor.KeptForCompaction(now)
}

func (l *Log) KnowsProducer(producer string) bool { return l.Producers.Knows(producer) }

func (l *Log) LastSequenceID(producer string) int64 { return l.Producers.LastSequenceID(producer) }

func (l *Log) LastSequenceIDs() map[string]int64 { return l.Producers.LastSequenceIDs() }

func (l *Log) Locate(ctx context.Context, mark uint64, earlier Point) (Point, error) {
	return l.Replication.Locate(ctx, mark, earlier)
}

func (l *Log) LostRun(ctx context.Context, index int64) (end int64, lost bool) {
	return l.Losses.LostRun(ctx, index)
}

func (l *Log) Mark(origin Origin) uint64 { return l.Sequences.Mark(origin) }

func (l *Log) Marks() Marks { return l.Sequences.Marks() }

func (l *Log) MarksBefore(index int64) Marks { return l.Sequences.MarksBefore(index) }

func (l *Log) NewCompaction() (*Compaction, error) { return l.Compactor.NewCompaction() }

func (l *Log) NumberedAt(index int64) (last Numbered, found bool) {
	return l.Sequences.NumberedAt(index)
}

func (l *Log) OriginLists() OriginLists { return l.Replication.OriginLists() }

func (l *Log) OriginState() OriginState { return l.Origins.OriginState() }

func (l *Log) Own() OwnOrigins { return l.Origins.Own() }

func (l *Log) Peer(region string) Peer { return l.Replication.Peer(region) }

func (l *Log) PendingMark(origin Origin) uint64 { return l.Sequences.PendingMark(origin) }

func (l *Log) ProducerHistory(ctx context.Context, name string) ProducerHistory {
	return l.Duplicates.ProducerHistory(ctx, name)
}

func (l *Log) ProducerNames() ProducerNames { return l.Producers.Names() }

func (l *Log) Property(name string) string { return l.Properties.Get(name) }

func (l *Log) PublishTimes() map[string]int64 { return l.Duplicates.PublishTimes() }

func (l *Log) ReadStartAfter(origin Origin, mark uint64) int64 {
	return l.Replication.ReadStartAfter(origin, mark)
}

func (l *Log) RecordExplicitIDs(ctx context.Context, name string) error {
	return l.Duplicates.RecordExplicitIDs(ctx, name)
}

func (l *Log) RecordReused(ctx context.Context, after, theirs uint64) error {
	return l.Origins.RecordReused(ctx, after, theirs)
}

func (l *Log) RegionsHolding(origin Origin) []string { return l.Replication.RegionsHolding(origin) }

func (l *Log) ReplaceOrigin(ctx context.Context) error { return l.Origins.Replace(ctx) }

func (l *Log) ReplicationCoverage() ReplicationCoverage {
	return l.UnreplicatedCounter.CompareWithPeers()
}

func (l *Log) RequestCompaction(ctx context.Context, below int64) error {
	return l.Compactor.Request(ctx, below)
}

func (l *Log) RequestedCompaction() int64 { return l.Compactor.Requested() }

func (l *Log) Restore(ctx context.Context, id int64, fetch Fetch) (restored int64, err error) {
	return l.Losses.Restore(ctx, id, fetch)
}

func (l *Log) Retained() int64 { return l.Trimmer.Retained() }

func (l *Log) SaveSubscriptionTombstones(ctx context.Context, data []byte) error {
	return l.Tombstones.Save(ctx, data)
}

func (l *Log) SetOriginLists(ctx context.Context, lists OriginLists) error {
	return l.Replication.SetOriginLists(ctx, lists)
}

func (l *Log) SetPeer(region string, p Peer) { l.Replication.SetPeer(region, p) }

func (l *Log) SetPeers(regions []string) { l.Replication.SetPeers(regions) }

func (l *Log) SetProducerFormat(format ProducerFormat) { l.Producers.SetFormat(format) }

func (l *Log) SetProperty(ctx context.Context, name, value string) error {
	return l.Properties.Set(ctx, name, value)
}

func (l *Log) SetReceiptsWait(wait bool) { l.Duplicates.SetReceiptsWait(wait) }

func (l *Log) SetRetention(r Retention) { l.Trimmer.SetRetention(r) }

func (l *Log) Settlement(horizon int64, highest map[Origin]Rank) *Settlement {
	return l.Replication.Settlement(horizon, highest)
}

func (l *Log) ShouldReplicate(region string, origin Origin) bool {
	return l.Replication.ShouldReplicate(region, origin)
}

func (l *Log) SkipReplicationBelow(below int64) { l.Replication.SkipBelow(below) }

func (l *Log) Skipped() map[string]uint64 { return l.Replication.Skipped() }

func (l *Log) StartedHere(e *Entry) bool { return l.Origins.StartedHere(e) }

func (l *Log) StoredIDs(ctx context.Context, name string) (StoredIDs, error) {
	return l.Producers.StoredIDs(ctx, name)
}

func (l *Log) SubscriptionTombstones() []byte { return l.Tombstones.Get() }

func (l *Log) TrackProducerRuns(follow bool) { l.Duplicates.TrackProducerRuns(follow) }

func (l *Log) TrimmedThrough() Marks { return l.Sequences.TrimmedThrough() }

func (l *Log) Truncated() int64 { return l.Trimmer.Truncated() }

func (l *Log) Unreplicated(e ReplicationCoverage) (t Tally, oldest int64, known bool) {
	return l.UnreplicatedCounter.Count(e)
}

func (l *Log) Hold(from int64) { l.Trimmer.Hold("events", from) }
