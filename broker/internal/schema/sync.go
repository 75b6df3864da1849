package schema

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// A region sends a peer the state of all of a topic's versions, whichever region added them. The peer merges what it
// can, and answers with the digests of the schemas that it lacks. Those come with the next request. Requests may be
// lost, repeated and crossed, since the merge does not depend on their order.
const (
	syncSubject = "schemas"
	syncTimeout = 15 * time.Second

	maxSyncSchemas, maxSyncBytes = 16, 2 << 20
)

var errGeneration = errors.New("the topic has been deleted in one of the two regions, and the other has yet to act on it")

type syncRequest struct {
	Topic      string            `json:"topic"`
	Generation policy.Generation `json:"generation"`
	Versions   []syncVersion     `json:"versions"`
}

type syncVersion struct {
	versionState
	Schema *Schema `json:"schema,omitempty"`
}

type syncResponse struct {
	Digests [][]byte `json:"digests"`
}

// send returns once a peer has all of a view's versions.
func (r *Registry) send(ctx context.Context, peer string, v view) error {
	var lacking syncResponse
	for range len(v.current) + 1 {
		o := syncRequest{Topic: v.topic.String(), Generation: v.generation}
		count, size := 0, int64(0)
		for _, version := range v.current {
			item := syncVersion{versionState: version.versionState}
			isWanted := slices.ContainsFunc(lacking.Digests, func(digest []byte) bool { return bytes.Equal(digest, version.Digest) })
			if isWanted && version.live() && count < maxSyncSchemas && size < maxSyncBytes {
				s, err := r.load(ctx, version)
				if err != nil {
					return err
				}
				item.Schema, count, size = &s, count+1, size+version.Size
			}
			o.Versions = append(o.Versions, item)
		}
		asking, cancel := context.WithTimeout(ctx, syncTimeout)
		var err error
		lacking, err = geo.Call[syncResponse](asking, r.Links, geo.Address{Region: peer}, syncSubject, o)
		cancel()
		if err != nil || len(lacking.Digests) == 0 {
			return err
		}
	}
	return fmt.Errorf("region %s keeps asking for schemas that it was sent", peer)
}

// receive takes another region's versions whatever the topic's policies say: its messages are written already.
func (r *Registry) receive(ctx context.Context, o syncRequest) (lacking syncResponse, err error) {
	topic, err := names.ParseTopic(o.Topic)
	if err != nil {
		return lacking, err
	}
	if slices.ContainsFunc(o.Versions, func(v syncVersion) bool { return !v.valid() }) {
		return lacking, errors.New("the offer is damaged")
	}
	rules, err := r.Rules(ctx, topic)
	if err != nil {
		return lacking, err
	}
	err = r.update(ctx, topic, func(e *edit) error {
		if e.generation != o.Generation {
			return errGeneration
		}
		lacking = syncResponse{}
		for _, item := range o.Versions {
			v, changed := e.current.mergeRemote(item.versionState)
			needed := v.live() && v.Ledger == 0
			switch {
			case !changed:
			case needed && (item.Schema == nil || len(e.pendingBlobs) == maxSyncSchemas):
				lacking.Digests = append(lacking.Digests, v.Digest)
			default:
				if err := r.put(ctx, e, v, item.Schema, rules); err != nil {
					return err
				}
			}
		}
		return r.noteConflicts(ctx, e, rules)
	})
	return lacking, err
}

// noteConflicts lists the versions that this region would have refused in the order that they now have.
// It does so before they are saved, so that no crash comes between taking one and saying so.
func (r *Registry) noteConflicts(ctx context.Context, e *edit, rules Rules) error {
	live, d := e.current.live(), requirementOf(rules.Strategy)
	isNew := func(v version) bool {
		return slices.ContainsFunc(e.pendingBlobs, func(d storage.PendingBlob) bool { return d.Ledger() == v.Ledger })
	}
	for i, v := range live {
		earlier := d.versionsToCheck(live[:i])
		if !isNew(v) {
			earlier = earlier.where(isNew)
		}
		if len(earlier) == 0 {
			continue
		}
		s, err := r.load(ctx, v)
		if err != nil {
			return err
		}
		p, err := r.parse(ctx, s)
		if err == nil {
			err = r.check(ctx, p, earlier, d, rules)
		}
		if errors.Is(err, ErrIncompatible) || errors.Is(err, ErrInvalid) {
			err = r.Catalog.Conflicts.Record(ctx, policy.Conflict{
				Kind: policy.Impossible, Subject: e.topic.String(), Field: "schema",
				Lost: policy.ConflictValue{Value: strconv.FormatInt(v.id(), 10), Region: v.Region, Time: time.UnixMilli(v.Time).UTC()},
				Reason: fmt.Sprintf("version %d from %s is kept so that its messages decode, though %s would have refused it: %v",
					v.id(), v.Region, r.Node.Region(), err),
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
