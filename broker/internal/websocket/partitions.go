package websocket

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// maxPartitions bounds a socket's broker connections.
	maxPartitions = 256
	// partitionPollInterval is how often a partitioned topic is looked at for new partitions.
	partitionPollInterval = 5 * time.Second

	// An upgrade waits out a takeover. A socket that is open waits longer.
	attachTimeout, reattachTimeout = 25 * time.Second, 2 * time.Minute
	minRetryDelay, maxRetryDelay   = 20 * time.Millisecond, time.Second
)

// attachment is a producer or a consumer on one partition.
type attachment interface {
	// open attaches it through a new broker connection.
	open(*brokerConn) error
	// serve returns once the broker connection has failed, or the session has ended.
	serve(*brokerConn) error
}

// partitionSet keeps an attachment on each partition of a topic, or on that topic if it has none.
type partitionSet[A attachment] struct {
	session *session
	topic   names.Topic
	// build is told whether the partition was added after the session began.
	build func(name names.Topic, late bool) A

	mu    sync.Mutex
	all   []A
	ready int // the first so many have been attached
}

// list leaves out the partitions that are being added.
func (p *partitionSet[A]) list() []A {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.all[:p.ready]
}

// begun includes them: one may be delivering while another is still waited for.
func (p *partitionSet[A]) begun() []A {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.all
}

// count asks this node's own binary frontend, which also creates the topic if policy says that it is to be partitioned.
func (p *partitionSet[A]) count() (int, error) {
	s := p.session
	var reply pb.PartitionsReply
	bc, err := s.connect(false, func(context.Context) (string, error) { return s.Node.Self().Name, nil }, func(bc *brokerConn) error {
		err := bc.call(pb.Kind_PARTITIONED_METADATA, &pb.Partitions{
			Topic: new(p.topic.String()), Request: soleID,
		}, pb.Kind_PARTITIONED_METADATA_RESPONSE, &reply)
		if err == nil && reply.GetFailed() {
			err = s.refused(reply.GetCode(), reply.GetReason())
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	bc.close()
	return int(reply.GetCount()), nil
}

// attach returns once all are attached, and keeps them so.
func (p *partitionSet[A]) attach() error {
	count, err := p.count()
	if err != nil {
		return err
	}
	return p.attachCounted(count)
}

func (p *partitionSet[A]) attachCounted(count int) error {
	if count == 0 {
		return p.add([]names.Topic{p.topic}, false)
	}
	if err := p.grow(count, false); err != nil {
		return err
	}
	s := p.session
	s.spawn(func() error {
		for tasks.Sleep(s.ctx, partitionPollInterval) {
			// If the topic has gone, its partitions say so.
			if count, err := s.Directory.Partitions(s.ctx, p.topic); err == nil {
				if err := p.grow(count, true); err != nil {
					return err
				}
			}
		}
		return nil
	})
	return nil
}

func (p *partitionSet[A]) grow(count int, late bool) error {
	if count > maxPartitions {
		return badInput(0, "a socket takes at most %d partitions, and %s has %d: connect to them one by one", maxPartitions, p.topic, count)
	}
	var added []names.Topic
	for i := len(p.list()); i < count; i++ {
		added = append(added, p.topic.WithPartition(i))
	}
	return p.add(added, late)
}

func (p *partitionSet[A]) add(added []names.Topic, late bool) (err error) {
	if err := p.session.buffer.addConns(len(added)); err != nil {
		return err
	}
	opened := make(chan error, len(added))
	for _, name := range added {
		a := p.build(name, late)
		p.mu.Lock()
		p.all = append(p.all, a)
		p.mu.Unlock()
		p.session.spawn(func() error { return p.session.keepAttached(name, a, late, opened) })
	}
	for range added {
		if err := <-opened; err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ready = len(p.all)
	return nil
}

// keepAttached serves an attachment wherever its topic goes, until the session ends. It reports how the first attempt went.
func (s *session) keepAttached(name names.Topic, a attachment, patient bool, opened chan<- error) error {
	owner := func(ctx context.Context) (string, error) {
		to, err := s.Lookup.Resolve(ctx, lookup.Request{Topic: name})
		if to.Redirect {
			return "", errElsewhere(to.Name)
		}
		return to.Name, s.refusedHere(err)
	}
	bc, err := s.connect(patient, owner, a.open)
	opened <- err
	if err != nil {
		return nil
	}
	for err == nil {
		_ = a.serve(bc) // attaching again tells whether the cause lasts
		bc.close()
		if !tasks.Sleep(s.ctx, minRetryDelay) {
			return nil
		}
		bc, err = s.connect(true, owner, a.open)
	}
	return err
}

// connect dials a node and opens something there, trying again while that may help.
func (s *session) connect(patient bool, locate func(context.Context) (string, error), open func(*brokerConn) error) (bc *brokerConn, err error) {
	limit := attachTimeout
	if patient {
		limit = reattachTimeout
	}
	ctx, cancel := context.WithTimeout(s.ctx, limit)
	defer cancel()
	temporary := func(err error) bool {
		p, told := errors.AsType[*clientError](err)
		return !told || p.retryable && patient
	}
	err = tasks.RetryIf(ctx, tasks.Backoff{Min: minRetryDelay, Max: maxRetryDelay}, temporary, func() error {
		bc, err = s.dial(ctx, locate, open)
		return err
	})
	if err != nil && temporary(err) {
		err = fmt.Errorf("cannot attach: %w", err)
	}
	return bc, err
}
