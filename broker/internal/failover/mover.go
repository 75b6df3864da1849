package failover

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

const (
	// Clients wait while the last entries are copied, so a move begins only once there are few.
	shortBacklog = 10_000
	// settleFor is how long consumers have to ack what they hold. The rest is delivered again in the other region.
	settleFor = 2 * time.Second
	// levelFor is how long one step waits for the last entries and acks to be copied.
	levelFor = 10 * time.Second
	// askFor outlasts a takeover, during which a region cannot answer for all its topics.
	askFor    = 10 * time.Second
	pollPause = 20 * time.Millisecond
	// copyingResumesIn counts in units of [Options.Second].
	copyingResumesIn = 3
)

var errOvertaken = errors.New("another node has taken the move further")

// mover takes one step of a move.
type mover struct {
	*Service
	policy.Move
	namespace policy.Namespace
	request   Request
	progress  Progress
	// resumed says that the move was asked for earlier, and so may have been called off since.
	resumed bool
	// heldUp is why the hand-over did not end in this step.
	heldUp error
}

// resuming returns the mover of a namespace's unfinished move.
func (s *Service) resuming(n policy.Namespace, state policy.Failover) *mover {
	return &mover{Service: s, Move: *state.Unfinished(), namespace: n, resumed: true, request: Request{SkipChecks: state.Last != nil && state.Last.SkipChecks}}
}

func (m *mover) cause() policy.Cause {
	return policy.Cause{By: m.request.By, SkipChecks: m.request.SkipChecks}
}

// advance takes the next step of a planned move.
func (m *mover) advance(ctx context.Context, state policy.Failover) error {
	if state.Under != nil && !m.request.DryRun {
		return m.handOver(ctx)
	}
	return m.begin(ctx)
}

// follow reports on a move that goes on by itself. It takes a step only for the sake of its figures, and of regions of version 1.
func (m *mover) follow(ctx context.Context) error {
	state := m.Catalog.Failover(m.namespace.Name)
	if move := state.Unfinished(); move != nil && move.From == m.From && move.To == m.To {
		next := m.resuming(m.namespace, state)
		next.progress = m.progress
		progress, err := next.outcome(ctx, next.advance(ctx, state))
		if m.progress = progress; progress.Stage == Refused || next.unfinished() {
			m.progress.Unfinished = next.unfinished()
			return err
		}
		state = m.Catalog.Failover(m.namespace.Name)
	}
	switch last := state.Last; {
	case last == nil && m.arrived(), last != nil && last.To == m.To && last.Stage == policy.Done:
		if err := m.confirm(ctx); err != nil || last == nil || !last.Forced {
			return err
		}
		m.progress.Detail += fmt.Sprintf(" Nothing more was handed over (%s).", last.Why())
	case last == nil:
		m.reach(Refused, "The move has been called off.")
	case last.To == m.To && last.Stage == policy.CalledOff:
		m.reach(Refused, "The move has been called off (%s). The clients stay in %s.", last.Why(), m.From)
	default:
		m.reach(Refused, "Another move has taken its place: %v.", last)
	}
	return nil
}

// refuse ends the step, and the move if it had been accepted.
func (m *mover) refuse(ctx context.Context, format string, args ...any) error {
	m.reach(Refused, format, args...)
	if m.request.DryRun || !m.unfinished() {
		return nil
	}
	check := m.progress.Checks[slices.IndexFunc(m.progress.Checks, func(c Check) bool { return c.Result == Failed })]
	return m.Catalog.CancelMove(ctx, m.namespace.Name, policy.Cause{Automatic: true, Reason: fmt.Sprintf("check %s failed: %s", check.Name, check.Detail)})
}

func (m *mover) reach(stage Stage, format string, args ...any) {
	m.progress.Stage, m.progress.Detail = stage, fmt.Sprintf(format, args...)
}

// ask returns a region's answer, once all its brokers know as much of the move as this node does.
func (m *mover) ask(ctx context.Context, region string, q question) (answer, error) {
	q.Namespace, q.Peer = m.namespace.Name.String(), m.To
	for started := time.Now(); ; {
		// Another node may take the move further meanwhile. What was to be handed over is then out of date.
		known := versionOf(m.Catalog.Failover(m.namespace.Name))
		if q.Expect != "" && q.Expect != known && q.Inherit != nil {
			return answer{}, errOvertaken
		}
		q.Expect = known
		a, err := geo.Ask[answer](ctx, m.Links, geo.Address{Region: region}, regionSubject, q)
		if err == nil {
			return a, nil
		}
		if errors.Is(err, geo.ErrNoAnswer) || time.Since(started) > askFor || !tasks.Sleep(ctx, pollPause) {
			return a, regionError{region, err}
		}
	}
}

// poll asks the source until its answer is good enough, the move has ended or the time is up, and returns the last.
func (m *mover) poll(ctx context.Context, q question, limit time.Duration, enough func(answer) bool) (answer, error) {
	for started := time.Now(); ; {
		a, err := m.ask(ctx, m.From, q)
		if err != nil || enough(a) || !m.underWay() || time.Since(started) > limit || !tasks.Sleep(ctx, pollPause) {
			return a, err
		}
	}
}

// begin checks the target, readies it, and if it is nearly level goes on to hand over.
func (m *mover) begin(ctx context.Context) error {
	view, err := m.look(ctx)
	// Another node has taken the move further meanwhile, so what the regions said no longer counts.
	if m.resumed && (m.underWay() || !m.unfinished()) {
		m.reach(HandingOver, "clients are waiting")
		return nil
	}
	if err != nil {
		m.progress.Checks = []Check{{Name: "link", Result: Failed, Detail: err.Error()}}
		return m.refuse(ctx, "Nothing was moved. If %s is lost, use --force.", m.From)
	}
	m.progress.Checks = view.checks()
	switch {
	case failed(m.progress.Checks) && !m.request.SkipChecks:
		return m.refuse(ctx, "Nothing was moved. Mend what failed, or use --skip-checks to move all the same.")
	case m.request.DryRun:
		m.reach(Ready, "%s can take the clients of %s. Nothing was changed.", m.To, m.From)
		return nil
	}
	// Once the source has closed its producers, it no longer knows which were running.
	if _, err := m.ask(ctx, m.To, question{Create: view.source.copiedTopics(), Inherit: view.source.running()}); err != nil {
		return err
	}
	source, err := m.ask(ctx, m.From, question{Replicate: true, Except: view.target.separateSubscriptions()})
	if err != nil {
		return err
	}
	if backlog := source.backlog(); backlog > shortBacklog || m.resumed && !m.unfinished() {
		m.reach(CatchingUp, "%s has yet to get %d entries; clients are still served in %s", m.To, backlog, m.From)
		if m.resumed {
			return nil
		}
		return m.Catalog.AskMove(ctx, m.namespace.Name, m.Move, m.cause())
	}
	if err := m.Catalog.BeginMove(ctx, m.namespace.Name, m.Move, m.cause()); err != nil {
		return err
	}
	return m.handOver(ctx)
}

// look gathers what the checks need. A third region is asked too, since replicating a subscription reaches it.
func (m *mover) look(ctx context.Context) (v view, err error) {
	v = view{Move: m.Move, hasHome: m.namespace.AutoFailover != nil, older: min(m.versionIn(m.From), m.versionIn(m.To)) < version.V2}
	v.moves = m.Catalog.Failover(m.namespace.Name).Counts[m.From]
	v.regions[0], _ = m.Catalog.Region(m.From)
	v.regions[1], _ = m.Catalog.Region(m.To)
	if v.source, err = m.askSourceOnceCopying(ctx); err != nil {
		return v, err
	}
	if v.target, err = m.ask(ctx, m.To, question{Schemas: true, Visitors: v.source.visitors()}); err != nil {
		return v, err
	}
	others := slices.DeleteFunc(m.Catalog.Regions(), func(region string) bool {
		return region == m.From || region == m.To || !m.namespace.ServedIn(region) || m.Catalog.Retired(region)
	})
	v.others, v.silent = m.askEach(ctx, others)
	return v, nil
}

// askSourceOnceCopying waits a little for topics that are not being copied, as some are not just after a start or a cut.
func (m *mover) askSourceOnceCopying(ctx context.Context) (answer, error) {
	for started := time.Now(); ; {
		a, err := m.ask(ctx, m.From, question{Schemas: true})
		if err != nil || !a.heldUp() || m.request.SkipChecks || time.Since(started) > copyingResumesIn*m.Second || !tasks.Sleep(ctx, 5*pollPause) {
			return a, err
		}
	}
}

// askEach also returns the regions that did not answer, sorted.
func (m *mover) askEach(ctx context.Context, regions []string) (answers map[string]answer, silent []string) {
	ctx, cancel := context.WithTimeout(ctx, askFor/2)
	defer cancel()
	answers = map[string]answer{}
	var mu sync.Mutex
	tasks.Each(regions, atOnce, func(region string) {
		a, err := m.ask(ctx, region, question{})
		mu.Lock()
		defer mu.Unlock()
		if answers[region] = a; err != nil {
			silent = append(silent, region)
		}
	})
	slices.Sort(silent)
	return answers, silent
}

// versionIn returns the version of a region, or of this one if that is lower.
func (s *Service) versionIn(region string) int {
	if region == s.Node.Region() {
		return s.Node.RegionVersion()
	}
	return s.Links.Version(region)
}

// handOver closes the source's clients, brings the target level, and sends them there.
func (m *mover) handOver(ctx context.Context) error {
	v, err := m.level(ctx)
	if err != nil {
		m.heldUp = err
		m.reach(HandingOver, "clients are waiting: %v", err)
		return nil
	}
	// Until it learnt of the subscriptions, the target was free to let go of their messages.
	if check := v.history(); check.Result == Failed && !m.request.SkipChecks {
		m.progress.Checks = []Check{check}
		return m.refuse(ctx, "The clients stay in %s.", m.From)
	}
	// Another node may have been taking the same step.
	if err := m.Catalog.FinishMove(ctx, m.namespace.Name, m.Move); err != nil && !m.arrived() {
		return err
	}
	return m.confirm(ctx)
}

func (m *mover) unfinished() bool {
	move := m.Catalog.Failover(m.namespace.Name).Unfinished()
	return move != nil && *move == m.Move
}

func (m *mover) underWay() bool {
	under := m.Catalog.Failover(m.namespace.Name).Under
	return under != nil && *under == m.Move
}

func (m *mover) arrived() bool {
	state := m.Catalog.Failover(m.namespace.Name)
	return state.Under == nil && state.Into == m.To
}

// level gives the target all that the source's clients rely on.
func (m *mover) level(ctx context.Context) (v view, err error) {
	v.Move = m.Move
	// From its answer on, the target gives consumers ids that are higher than the source's.
	if v.target, err = m.ask(ctx, m.To, question{}); err != nil {
		return v, err
	}
	if _, err := m.poll(ctx, question{}, settleFor, answer.settled); err != nil {
		return v, err
	}
	vacate := question{Vacate: true, Replicate: true, Except: v.target.separateSubscriptions()}
	if v.source, err = m.poll(ctx, vacate, levelFor, answer.level); err != nil {
		return v, err
	}
	if !v.source.level() {
		return v, errors.New(v.source.lagging(m.To))
	}
	if !m.underWay() { // the target may be serving the producers by now
		return v, errOvertaken
	}
	v.target, err = m.ask(ctx, m.To, question{Create: v.source.copiedTopics(), Inherit: v.source.legacies()})
	return v, err
}

// force needs only the target.
func (m *mover) force(ctx context.Context) error {
	target, err := m.ask(ctx, m.To, question{})
	if err != nil {
		return err
	}
	m.progress.Checks = forcedChecks(m.Move, target, m.From != m.To && m.Links.Up(m.From))
	if m.namespace.AutoFailover != nil {
		m.progress.Checks = append(m.progress.Checks, forcedHome(m.To))
	}
	if m.request.DryRun {
		m.reach(Ready, "%s can take the clients of %s without it. Nothing was changed.", m.To, m.From)
		return nil
	}
	if err := m.Catalog.ForceMove(ctx, m.namespace.Name, m.Move, m.cause()); err != nil {
		return err
	}
	return m.confirm(ctx)
}

func (m *mover) callOff(ctx context.Context) error {
	if m.request.DryRun {
		m.reach(Ready, "No client has left %s yet. Nothing was changed.", m.To)
		return nil
	}
	if err := m.Catalog.CancelMove(ctx, m.namespace.Name, m.cause()); err != nil {
		return err
	}
	err := m.confirm(ctx)
	// Another region may have ended the move before it heard of this, and its step may be the one that holds.
	if last := m.Catalog.Failover(m.namespace.Name).Last; err == nil && last != nil && last.Stage == policy.Done {
		m.reach(HandingOver, "the clients had just gone to %s, and will be brought back", m.From)
	}
	return err
}

// confirm waits until the target serves. The other region is waited for only while it is within reach.
func (m *mover) confirm(ctx context.Context) error {
	if _, err := m.ask(ctx, m.To, question{Serving: true}); err != nil {
		return err
	}
	m.reach(Done, "%s serves the clients of %s.", m.To, m.namespace.Name)
	if m.From == "" || m.request.Force {
		return nil
	}
	if _, err := m.ask(ctx, m.From, question{}); err != nil {
		m.progress.Detail += fmt.Sprintf(" %s will follow once it hears of it: %v.", m.From, err)
	}
	return nil
}

// What the steps read from the source's and the target's answers.

func (a answer) topicNames() []string { return slices.Sorted(maps.Keys(a.Topics)) }

func (a answer) copiedTopics() []string {
	return slices.DeleteFunc(a.topicNames(), func(name string) bool { return !a.Topics[name].Copied })
}

func (a answer) backlog() (entries int64) {
	for _, t := range a.Topics {
		entries += t.Backlog
	}
	return entries
}

func (a answer) settled() bool {
	return !slices.ContainsFunc(slices.Collect(maps.Values(a.Topics)), func(t topic.Standing) bool { return t.Outstanding })
}

func (a answer) heldUp() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(a.Topics)), func(t topic.Standing) bool { return t.Waiting != "" && !t.Level })
}

func (a answer) level() bool { return a.lagging("") == "" }

// lagging says what a peer lacks, if anything.
func (a answer) lagging(peer string) string {
	for _, name := range a.copiedTopics() {
		switch t := a.Topics[name]; {
		case t.Level:
		case t.Waiting != "":
			return fmt.Sprintf("%s is not copied: %s", name, t.Waiting)
		case t.Unconfirmed && t.Backlog == 0:
			return fmt.Sprintf("%s has messages that fewer than the %d regions of policy remoteAcks hold", name, t.RemoteAcks)
		default:
			return fmt.Sprintf("%s has yet to get %s, and the last acks of %s", peer, several(a.backlog(), "entry", "entries"), name)
		}
	}
	return ""
}

// separateSubscriptions returns, by topic, those that are the region's own.
func (a answer) separateSubscriptions() map[string][]string {
	separate := map[string][]string{}
	for name, t := range a.Topics {
		for subscription, s := range t.Subscriptions {
			if !s.Replicated {
				separate[name] = append(separate[name], subscription)
			}
		}
	}
	return separate
}

func (a answer) legacies() map[string]topic.Legacy {
	legacies := map[string]topic.Legacy{}
	for name, t := range a.Topics {
		if t.Copied {
			legacies[name] = t.Legacy
		}
	}
	return legacies
}

// running returns the part of the legacies that does no harm if the move never happens.
func (a answer) running() map[string]topic.Legacy {
	legacies := a.legacies()
	for name, legacy := range legacies {
		legacies[name] = topic.Legacy{Running: legacy.Running}
	}
	return legacies
}

func (a answer) visitors() (all []visitor) {
	for _, name := range a.topicNames() {
		for _, c := range a.Topics[name].Clients {
			all = append(all, visitor{Topic: name, Attached: c})
		}
	}
	return all
}
