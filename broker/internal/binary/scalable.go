package binary

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/groups"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/internal/clientport"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// The SCALABLE_TOPIC commands of Pulsar 5's v5 client API, over ordinary topics. The client asks for a topic's layout, which is a
// list of segments, and opens an ordinary producer or consumer on each. Here a segment is a partition, or the whole of a topic
// that has none, and so it never splits or merges. A stream consumer, or a checkpoint consumer in a group, is assigned some of them.

const (
	scalableScheme, persistentScheme = "topic://", "persistent://"
	hashSlots                        = 1 << 16
	maxGroupConsumers                = 1000 // of a connection
)

var (
	errTooManyLayouts        = errcode.NotAllowed.Errorf("a connection may follow the layouts of at most %d topics", maxAttached)
	errTooManyGroupConsumers = errcode.NotAllowed.Errorf("a connection may have at most %d stream and checkpoint consumers in groups", maxGroupConsumers)
)

// ordinaryName returns the topic that a scalable topic's name stands for, and any other name as it is.
func ordinaryName(name string) string {
	if path, scalable := strings.CutPrefix(name, scalableScheme); scalable {
		return persistentScheme + path
	}
	return name
}

// A layout is a topic with so many partitions, which may be none.
type layout struct {
	topic      names.Topic
	partitions int
}

// segments have ranges of hashes only for form's sake: a client routes keys among them as among partitions.
func (l layout) segments() (all []*pb.Layout_Segment) {
	count := max(l.partitions, 1)
	for i := range count {
		name, start := l.topic, i*hashSlots/count
		if l.partitions > 0 {
			name = name.WithPartition(i)
		}
		all = append(all, &pb.Layout_Segment{
			Id: new(uint64(i)), Start: new(uint32(start)), End: new(uint32(max((i+1)*hashSlots/count-1, start))), Topic: new(name.String()),
			State: new(int32(0)), CreatedEpoch: new(uint64(0)), CreatedTime: new(uint64(0)),
		})
	}
	return all
}

// scalableTopics keeps one client's layouts and assignments up to date.
type scalableTopics struct {
	clientContext
	layouts   idTable[layoutSession]
	members   idTable[groupSession]
	following sync.Once
}

func newScalableTopics(c clientContext) *scalableTopics {
	return &scalableTopics{
		clientContext: c,
		layouts:       newIDTable[layoutSession](c.server.slots, maxAttached, errTooManyLayouts),
		members:       newIDTable[groupSession](c.server.slots, maxGroupConsumers, errTooManyGroupConsumers),
	}
}

// layoutOf may create a partitioned topic, as a client's question about partitions does. It waits out temporary failures, which
// the client would hand to its application.
func (s *scalableTopics) layoutOf(ctx context.Context, name names.Topic, mayCreate bool) (layout, error) {
	if parent, index := name.Partition(); index >= 0 {
		return layout{}, errcode.NotAllowed.Errorf("the v5 API opens whole topics: name %s, not one of its partitions", parent)
	}
	if !name.Persistent {
		return layout{}, notSupported("non-persistent topics in the v5 API are")
	}
	var count int
	temporary := func(err error) bool {
		return errcode.Of(err) == errcode.Unavailable && !s.server.options.Node.Detached()
	}
	err := tasks.RetryIf(ctx, tasks.Backoff{Min: 50 * time.Millisecond, Max: time.Second}, temporary, func() (err error) {
		count, err = s.partitionsOf(ctx, name, mayCreate)
		return err
	})
	s.following.Do(func() { s.server.tasks.Go(s.follow) })
	return layout{name, count}, err
}

// grow reports whether the topic has gained partitions.
func (s *scalableTopics) grow(l *layout) bool {
	count := s.server.options.Catalog.Partitions.Count(l.topic)
	if l.partitions == 0 || count <= l.partitions {
		return false
	}
	l.partitions = count
	return true
}

func (s *scalableTopics) follow(context.Context) {
	for {
		changed := s.server.catalogChanged.Next()
		s.conn.out.awaitRoom()
		s.refresh()
		if !tasks.Await(s.conn.ctx, changed) || !tasks.Sleep(s.conn.ctx, watchUpdateDelay) {
			return
		}
	}
}

// refresh applies changes of partitions, permissions and homes.
func (s *scalableTopics) refresh() {
	for _, l := range s.layouts.where(func(*layoutSession) bool { return true }) {
		l.refresh()
	}
	for _, g := range s.members.where(func(*groupSession) bool { return true }) {
		g.refresh()
	}
}

func (s *scalableTopics) disconnect() {
	s.layouts.freeAll()
	for _, g := range s.members.freeAll() {
		g.end((*groups.Member).Disconnect)
	}
}

// A layoutSession sends a topic's layout, and again whenever that changes.
type layoutSession struct {
	owner      *scalableTopics
	id         uint64
	permission requiredPermission

	mu      sync.Mutex
	started bool
	layout  layout
	broker  string // at which a consumer should join its group; if empty, at its service URL
}

func (s *scalableTopics) openLayout(command *pb.LayoutLookup) {
	l := &layoutSession{owner: s, id: command.GetSession(), permission: mayLookUp(ordinaryName(command.GetTopic()))}
	fail := func(err error) {
		s.layouts.remove(l.id, l)
		s.conn.out.send(pb.Kind_SCALABLE_TOPIC_UPDATE, &pb.LayoutUpdate{Session: &l.id, Code: codeOf(err), Reason: new(err.Error())})
	}
	if err := s.layouts.add(l.id, l); err != nil {
		fail(err)
		return
	}
	s.requests.run(l.permission, fail, func(ctx context.Context) error {
		found, err := s.layoutOf(ctx, l.permission.topic, command.GetMayCreate())
		if err != nil {
			return err
		}
		broker := s.groupBroker(ctx, found.topic)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.started, l.layout, l.broker = true, found, broker
		s.grow(&l.layout)
		l.send()
		return nil
	})
}

// groupBroker returns the topic's owner. Any broker would do, but a client's service URL may lead to another region.
// Behind a single address it returns nothing, since the client may reach no other.
func (s *scalableTopics) groupBroker(ctx context.Context, name names.Topic) string {
	to, err := s.server.options.Lookup.Resolve(ctx, lookup.Request{
		Topic: name, Redirected: true, Listener: clientport.ListenerOf(s.conn.socket.LocalAddr()), CanRedial: true, RotatesHosts: true,
	})
	switch {
	case err != nil, to.Dialled:
		return ""
	case s.conn.tls() != nil:
		return to.PulsarTLS
	}
	return to.Pulsar
}

func (s *scalableTopics) closeLayout(command *pb.LayoutLookup) {
	if l := s.layouts.get(command.GetSession()); l != nil {
		s.layouts.remove(l.id, l)
	}
}

func (l *layoutSession) refresh() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.started && l.owner.session.checkPermission(l.permission) == nil && l.owner.grow(&l.layout) {
		l.send()
	}
}

// send is called with l.mu held. The Java client reads only the first URL, even over TLS.
func (l *layoutSession) send() {
	described := &pb.Layout{Epoch: new(uint64(l.layout.partitions)), Segments: l.layout.segments()}
	if l.broker != "" {
		described.Url = &l.broker
		if l.owner.conn.tls() != nil {
			described.TlsUrl = &l.broker
		}
	}
	name := scalableScheme + strings.TrimPrefix(l.layout.topic.String(), persistentScheme)
	l.owner.conn.out.send(pb.Kind_SCALABLE_TOPIC_UPDATE, &pb.LayoutUpdate{Session: &l.id, Layout: described, Topic: &name})
}

// A groupSession tells a consumer which segments are its own.
type groupSession struct {
	owner      *scalableTopics
	id         uint64
	permission requiredPermission
	placed     chan struct{} // closed once it has a share

	mu              sync.Mutex
	member          *groups.Member
	layout          layout
	home            string // the region that served the namespace when it joined
	share           *groups.Share
	answered, ended bool
	sent            []uint64 // the ids of its segments
}

func (s *scalableTopics) joinGroup(command *pb.JoinGroup) {
	g := &groupSession{
		owner: s, id: command.GetConsumer(), placed: make(chan struct{}),
		permission: maySubscribe(ordinaryName(command.GetTopic()), command.GetGroup()),
	}
	fail := func(err error) {
		g.leave()
		s.conn.errorReplier(pb.Kind_SCALABLE_TOPIC_SUBSCRIBE_RESPONSE, command.GetRequest())(err)
	}
	if former := s.members.get(g.id); former != nil {
		former.end((*groups.Member).Disconnect)
	}
	if err := s.members.add(g.id, g); err != nil {
		fail(err)
		return
	}
	s.requests.run(g.permission, fail, func(ctx context.Context) error {
		if err := g.join(ctx, command); err != nil {
			return err
		}
		if !tasks.Await(ctx, g.placed) {
			return fmt.Errorf("group %.200q cannot be joined yet, since the metadata store is not answering", command.GetGroup())
		}
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.ended {
			return errClosed
		}
		g.answered = true
		s.grow(&g.layout)
		s.conn.out.send(pb.Kind_SCALABLE_TOPIC_SUBSCRIBE_RESPONSE, &pb.GroupJoined{Request: new(command.GetRequest()), Assignment: g.assign()})
		return nil
	})
}

func (g *groupSession) join(ctx context.Context, command *pb.JoinGroup) error {
	s := g.owner
	if err := cmp.Or(errcode.NotAllowed.Wrap(names.CheckSubscription(command.GetGroup())), checkLabel("consumer name", command.GetName())); err != nil {
		return err
	}
	if command.GetType() != streamConsumer && command.GetType() != checkpointConsumer {
		return notSupported(fmt.Sprintf("consumers of type %d are", command.GetType()))
	}
	found, err := s.layoutOf(ctx, g.permission.topic, true)
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ended {
		return errClosed
	}
	g.layout, g.home = found, g.currentHome()
	group := groups.Group{Topic: found.topic.String(), Name: command.GetGroup(), Checkpoint: command.GetType() == checkpointConsumer}
	g.member, err = s.server.options.Groups.Join(group, command.GetName(), g.setShare)
	return err
}

// The types of JoinGroup.
const streamConsumer, checkpointConsumer = 0, 1

func (g *groupSession) currentHome() string {
	o := &g.owner.server.options
	return o.Catalog.Failovers.Get(g.permission.topic.Namespace).Home(o.Node.Region())
}

func (g *groupSession) setShare(share groups.Share) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.share == nil {
		close(g.placed)
	}
	g.share = &share
	g.sendChange()
}

// refresh ends the connection if the consumer must join again, since the protocol has no other way to make it. A group is one
// region's, so its members follow their namespace. One that has lost its permission is then told why it cannot join.
func (g *groupSession) refresh() {
	g.mu.Lock()
	if !g.answered || g.ended {
		g.mu.Unlock()
		return
	}
	moved := g.home != g.currentHome()
	if g.owner.grow(&g.layout) {
		g.sendChange()
	}
	g.mu.Unlock()
	if moved || g.owner.session.checkPermission(g.permission) != nil {
		g.leave()
		g.owner.conn.out.finish()
	}
}

// assign returns the segments of its share. The epoch stays 0, since a client disregards one that has fallen, as when a topic
// is made again. g.mu is held.
func (g *groupSession) assign() *pb.Assignment {
	assignment := &pb.Assignment{Epoch: new(uint64(0))}
	g.sent = nil
	for i, s := range g.layout.segments() {
		if g.share.Has(i) {
			assignment.Segments = append(assignment.Segments, &pb.Assignment_Segment{Id: s.Id, Start: s.Start, End: s.End, Topic: s.Topic})
			g.sent = append(g.sent, s.GetId())
		}
	}
	return assignment
}

// sendChange is called with g.mu held.
func (g *groupSession) sendChange() {
	if !g.answered || g.ended {
		return
	}
	before := g.sent
	if assignment := g.assign(); !slices.Equal(before, g.sent) {
		g.owner.conn.out.send(pb.Kind_SCALABLE_TOPIC_ASSIGNMENT_UPDATE, &pb.AssignmentUpdate{Consumer: &g.id, Assignment: assignment})
	}
}

func (g *groupSession) end(how func(*groups.Member)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.ended && g.member != nil {
		how(g.member)
	}
	g.ended = true
}

func (g *groupSession) leave() {
	g.owner.members.remove(g.id, g)
	g.end((*groups.Member).Leave)
}

func (s *scalableTopics) leaveGroup(command *pb.LeaveGroup) {
	if g := s.members.get(command.GetConsumer()); g != nil {
		g.leave()
	}
	s.conn.succeed(command.GetRequest())
}

// refuseWatch answers the watches that Pulsar 5 added, in the updates that their clients wait for. Each starts with its id.
func (c *conn) refuseWatch(frame wire.Frame) error {
	return decodeAndHandle(frame, func(watch *pb.Request) {
		id := new(watch.GetRequest())
		if frame.Kind == pb.Kind_WATCH_TC_ASSIGNMENTS {
			err := fmt.Errorf("%v: %w", frame.Kind, errTransactions)
			c.out.send(pb.Kind_WATCH_TC_ASSIGNMENTS_UPDATE, &pb.CoordinatorsRefused{Watch: id, Code: codeOf(err), Reason: new(err.Error())})
			return
		}
		err := fmt.Errorf("%v: %w: name each topic", frame.Kind, notSupported("consumers of a namespace's scalable topics are"))
		c.out.send(pb.Kind_WATCH_SCALABLE_TOPICS_UPDATE, &pb.ScalableTopicsRefused{Watch: id, Code: codeOf(err), Reason: new(err.Error())})
	})
}
