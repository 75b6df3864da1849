package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

const (
	// Clients wait while the last entries are copied, so a move begins only once there are few.
	maxHandoverBacklog = 10_000
	// ackGracePeriod is how long consumers have to ack what they hold. The rest is delivered again in the other region.
	ackGracePeriod = 2 * time.Second
	// catchUpTimeout is how long one step waits for the last entries and acks to be copied.
	catchUpTimeout = 10 * time.Second
	// queryRetryTimeout outlasts a takeover, during which a region cannot answer for all its topics.
	queryRetryTimeout = 10 * time.Second
	pollInterval      = 20 * time.Millisecond
	// copyingResumesIn counts in units of [Options.Second].
	copyingResumesIn = 3
)

var errOvertaken = errors.New("another node has taken the move further")

type moveStep struct {
	*Options
	policy.Move
	namespace policy.Namespace
	request   adminapi.MoveRequest
	progress  adminapi.MoveProgress
	// resumed says that the move was requested earlier, and so may have been cancelled since.
	resumed bool
	// handoverErr is why the hand-over did not end in this step.
	handoverErr error
}

// resumeMove returns the next step of a namespace's unfinished move.
func resumeMove(o *Options, n policy.Namespace, state policy.Failover) *moveStep {
	request := adminapi.MoveRequest{SkipChecks: state.LastMove != nil && state.LastMove.SkipChecks}
	return &moveStep{Options: o, Move: *state.UnfinishedMove(), namespace: n, resumed: true, request: request}
}

func (m *moveStep) state() policy.Failover { return m.Catalog.Failovers.Get(m.namespace.Name) }

func (m *moveStep) cause() policy.MoveCause {
	return policy.MoveCause{By: m.request.By, SkipChecks: m.request.SkipChecks}
}

// outcome turns a timeout, as with very many topics, into progress, so that the caller asks again. The step's work is
// kept, whereas an error would leave the clients waiting for the operator.
func (m *moveStep) outcome(ctx context.Context, err error) (adminapi.MoveProgress, error) {
	if err != nil && ctx.Err() != nil {
		m.setStage(adminapi.HandingOver, "the step took longer than %v: %v", stepTimeout, err)
		return m.progress, nil
	}
	return m.progress, err
}

// follow reports on a move that the brokers are driving. It takes a step itself only to get current figures, and to
// keep the move going in regions of version 1.
func (m *moveStep) follow(ctx context.Context) error {
	state := m.state()
	if move := state.UnfinishedMove(); move != nil && move.From == m.From && move.To == m.To {
		next := resumeMove(m.Options, m.namespace, state)
		next.progress = m.progress
		progress, err := next.outcome(ctx, next.advance(ctx, state))
		progress.Unfinished = next.unfinished()
		m.progress = progress
		if progress.Stage == adminapi.Refused || progress.Unfinished {
			return err
		}
		state = m.state()
	}
	switch last := state.LastMove; {
	case last == nil && m.completed(), last != nil && last.To == m.To && last.Stage == policy.Done:
		if err := m.awaitServing(ctx); err != nil || last == nil || !last.Forced {
			return err
		}
		m.progress.Detail += fmt.Sprintf(" Nothing more was handed over (%s).", last.DescribeCause())
	case last == nil:
		m.setStage(adminapi.Refused, "The move has been called off.")
	case last.To == m.To && last.Stage == policy.Cancelled:
		m.setStage(adminapi.Refused, "The move has been called off (%s). The clients stay in %s.", last.DescribeCause(), m.From)
	default:
		m.setStage(adminapi.Refused, "Another move has taken its place: %v.", last)
	}
	return nil
}

// refuse ends the step, and the move if it had been accepted.
func (m *moveStep) refuse(ctx context.Context, format string, args ...any) error {
	m.setStage(adminapi.Refused, format, args...)
	if m.request.DryRun || !m.unfinished() {
		return nil
	}
	check := m.progress.Checks[slices.IndexFunc(m.progress.Checks, failed)]
	return m.Catalog.Failovers.CancelMove(ctx, m.namespace.Name, policy.MoveCause{Automatic: true, Reason: fmt.Sprintf("check %s failed: %s", check.Name, check.Detail)})
}

func (m *moveStep) setStage(stage adminapi.MoveStage, format string, args ...any) {
	m.progress.Stage = stage
	m.progress.Detail = fmt.Sprintf(format, args...)
}

// queryRegion returns a region's answer, once all its brokers know as much of the move as this node does.
func (m *moveStep) queryRegion(ctx context.Context, region string, q regionQuery) (regionState, error) {
	q.Namespace, q.Peer = m.namespace.Name.String(), m.To
	for started := time.Now(); ; {
		// Another node may take the move further meanwhile. What was to be handed over is then out of date.
		known := stateFingerprint(m.state())
		if q.ExpectedState != "" && q.ExpectedState != known && q.ProducerStates != nil {
			return regionState{}, errOvertaken
		}
		q.ExpectedState = known
		a, err := geo.Call[regionState](ctx, m.Links, geo.Address{Region: region}, regionSubject, q)
		if err == nil {
			return a, nil
		}
		if errors.Is(err, geo.ErrNoAnswer) || time.Since(started) > queryRetryTimeout || !tasks.Sleep(ctx, pollInterval) {
			return a, regionError{region, errcode.Unavailable.Wrap(err)} // its code is not about the caller's request
		}
	}
}

// pollSource asks the source until its answer is good enough or the time is up, and returns the last.
func (m *moveStep) pollSource(ctx context.Context, q regionQuery, limit, interval time.Duration, enough func(regionState) bool) (regionState, error) {
	for started := time.Now(); ; {
		a, err := m.queryRegion(ctx, m.From, q)
		if err != nil || enough(a) || time.Since(started) > limit || !tasks.Sleep(ctx, interval) {
			return a, err
		}
	}
}

// advance takes the next step of a planned move. Unless the hand-over has begun, it runs the checks and prepares the
// target. If that has nearly caught up, it goes on to the hand-over.
func (m *moveStep) advance(ctx context.Context, state policy.Failover) error {
	if state.Handover != nil && !m.request.DryRun {
		return m.handOver(ctx)
	}
	reported, err := m.gatherState(ctx)
	// Another node has taken the move further meanwhile, so what the regions said no longer counts.
	if m.resumed && (m.handingOver() || !m.unfinished()) {
		m.setStage(adminapi.HandingOver, "clients are waiting")
		return nil
	}
	if err != nil {
		m.progress.Checks = []adminapi.Check{{Name: "link", Result: adminapi.Failed, Detail: err.Error()}}
		return m.refuse(ctx, "Nothing was moved. If %s is lost, use --force.", m.From)
	}
	m.progress.Checks = reported.checks()
	switch {
	case slices.ContainsFunc(m.progress.Checks, failed) && !m.request.SkipChecks:
		return m.refuse(ctx, "Nothing was moved. Mend what failed, or use --skip-checks to move all the same.")
	case m.request.DryRun:
		m.setStage(adminapi.Ready, "%s can take the clients of %s. Nothing was changed.", m.To, m.From)
		return nil
	}
	// Tell the target now which producers are running: once the source has closed them, it no longer knows.
	if _, err := m.queryRegion(ctx, m.To, regionQuery{CreateTopics: reported.source.replicatedTopics(), ProducerStates: reported.source.runningProducers()}); err != nil {
		return err
	}
	source, err := m.queryRegion(ctx, m.From, regionQuery{ReplicateSubscriptions: true, ExceptSubscriptions: reported.target.localSubscriptions()})
	if err != nil {
		return err
	}
	if backlog := source.backlog(); backlog > maxHandoverBacklog || m.resumed && !m.unfinished() {
		m.setStage(adminapi.CatchingUp, "%s has yet to get %d entries; clients are still served in %s", m.To, backlog, m.From)
		if m.resumed {
			return nil
		}
		return m.Catalog.Failovers.RequestMove(ctx, m.namespace.Name, m.Move, m.cause())
	}
	if err := m.Catalog.Failovers.BeginMove(ctx, m.namespace.Name, m.Move, m.cause()); err != nil {
		return err
	}
	return m.handOver(ctx)
}

// gatherState gathers what the checks need. A third region is asked too, since replicating a subscription reaches it.
func (m *moveStep) gatherState(ctx context.Context) (v preflight, err error) {
	v = preflight{Move: m.Move, autoFailover: m.namespace.AutoFailover != nil, hasVersion1: min(m.regionVersion(m.From), m.regionVersion(m.To)) < version.V2}
	v.sourceEpoch = m.state().Epochs[m.From]
	v.regions[0], _ = m.Catalog.Regions.Get(m.From)
	v.regions[1], _ = m.Catalog.Regions.Get(m.To)
	// Just after a start or a cut, some topics are not being copied yet.
	copying := func(a regionState) bool { return m.request.SkipChecks || !a.anyTopic(topicStatus.heldUp) }
	v.source, err = m.pollSource(ctx, regionQuery{ListSchemas: true}, copyingResumesIn*m.Second, 5*pollInterval, copying)
	if err != nil {
		return v, err
	}
	v.target, err = m.queryRegion(ctx, m.To, regionQuery{ListSchemas: true, ClientsToAuthorize: v.source.movingClients()})
	if err != nil {
		return v, err
	}
	v.others, v.silent = m.queryOtherRegions(ctx)
	return v, nil
}

// queryOtherRegions asks the namespace's regions other than the move's two. It also returns those that did not answer, sorted.
func (m *moveStep) queryOtherRegions(ctx context.Context) (answers map[string]regionState, silent []string) {
	regions := slices.DeleteFunc(m.Catalog.Regions.Voters(), func(region string) bool { return region == m.From || region == m.To || !m.namespace.ServedIn(region) })
	ctx, cancel := context.WithTimeout(ctx, queryRetryTimeout/2)
	defer cancel()
	answers, failures := tasks.Gather(regions, maxConcurrency, func(region string) (regionState, error) { return m.queryRegion(ctx, region, regionQuery{}) })
	return answers, slices.Sorted(maps.Keys(failures))
}

// regionVersion returns a region's version, or this region's if that is lower.
func (m *moveStep) regionVersion(region string) int {
	if region == m.Node.Region() {
		return m.Node.RegionVersion()
	}
	return m.Links.Version(region)
}

// handOver closes the source's clients, waits for the target to catch up, and redirects the clients there.
func (m *moveStep) handOver(ctx context.Context) error {
	v, err := m.catchUpTarget(ctx)
	if err != nil {
		m.handoverErr = err
		m.setStage(adminapi.HandingOver, "clients are waiting: %v", err)
		return nil
	}
	// Until it learnt of the subscriptions, the target was free to trim their messages.
	if check := v.checkHistory(); failed(check) && !m.request.SkipChecks {
		m.progress.Checks = []adminapi.Check{check}
		return m.refuse(ctx, "The clients stay in %s.", m.From)
	}
	// Another node may have been taking the same step.
	if err := m.Catalog.Failovers.FinishMove(ctx, m.namespace.Name, m.Move); err != nil && !m.completed() {
		return err
	}
	return m.awaitServing(ctx)
}

func (m *moveStep) unfinished() bool {
	move := m.state().UnfinishedMove()
	return move != nil && *move == m.Move
}

func (m *moveStep) handingOver() bool {
	move := m.state().Handover
	return move != nil && *move == m.Move
}

func (m *moveStep) completed() bool {
	state := m.state()
	return state.Handover == nil && state.LastTarget == m.To
}

// catchUpTarget disconnects the source's clients, and returns once the target has their entries, acks and producer
// state.
func (m *moveStep) catchUpTarget(ctx context.Context) (v preflight, err error) {
	v.Move = m.Move
	// Once the target has answered, it uses its new failover epoch, so its message ids are higher than the source's.
	v.target, err = m.queryRegion(ctx, m.To, regionQuery{})
	if err != nil {
		return v, err
	}
	acked := func(a regionState) bool { return !a.anyTopic(topicStatus.awaitsAcks) || !m.handingOver() }
	if _, err := m.pollSource(ctx, regionQuery{}, ackGracePeriod, pollInterval, acked); err != nil {
		return v, err
	}
	disconnect := regionQuery{DisconnectClients: true, ReplicateSubscriptions: true, ExceptSubscriptions: v.target.localSubscriptions()}
	var targetErr error
	caughtUp := func(a regionState) bool {
		// The clients are waiting, and a target that is lost will not catch up.
		if m.To != m.Node.Region() && !m.Links.Up(m.To) {
			targetErr = regionError{m.To, errcode.Unavailable.Errorf("the link to it is down")}
		}
		return targetErr != nil || a.describeLag(m.To) == "" || !m.handingOver()
	}
	v.source, err = m.pollSource(ctx, disconnect, catchUpTimeout, pollInterval, caughtUp)
	if err := cmp.Or(err, targetErr); err != nil {
		return v, err
	}
	if lag := v.source.describeLag(m.To); lag != "" {
		return v, errors.New(lag)
	}
	if !m.handingOver() { // the target may be serving the producers by now
		return v, errOvertaken
	}
	v.target, err = m.queryRegion(ctx, m.To, regionQuery{CreateTopics: v.source.replicatedTopics(), ProducerStates: v.source.producerStates()})
	return v, err
}

// force needs only the target.
func (m *moveStep) force(ctx context.Context) error {
	target, err := m.queryRegion(ctx, m.To, regionQuery{})
	if err != nil {
		return err
	}
	m.progress.Checks = forcedChecks(m.Move, target, m.From != m.To && m.Links.Up(m.From))
	if m.namespace.AutoFailover != nil {
		const warning = " will serve without a majority: if the other regions are only cut off, one of them may serve as well"
		m.progress.Checks = append(m.progress.Checks, adminapi.Check{Name: "majority", Result: adminapi.Warning, Detail: m.To + warning})
	}
	if m.request.DryRun {
		m.setStage(adminapi.Ready, "%s can take the clients of %s without it. Nothing was changed.", m.To, m.From)
		return nil
	}
	if err := m.Catalog.Failovers.ForceMove(ctx, m.namespace.Name, m.Move, m.cause()); err != nil {
		return err
	}
	return m.awaitServing(ctx)
}

func (m *moveStep) cancel(ctx context.Context) error {
	if m.request.DryRun {
		m.setStage(adminapi.Ready, "No client has left %s yet. Nothing was changed.", m.To)
		return nil
	}
	if err := m.Catalog.Failovers.CancelMove(ctx, m.namespace.Name, m.cause()); err != nil {
		return err
	}
	err := m.awaitServing(ctx)
	// Another region may have ended the move before it heard of this, and its step may be the one that holds.
	if last := m.state().LastMove; err == nil && last != nil && last.Stage == policy.Done {
		m.setStage(adminapi.HandingOver, "the clients had just gone to %s, and will be brought back", m.From)
	}
	return err
}

// awaitServing waits until the target serves. The other region is waited for only while it is within reach.
func (m *moveStep) awaitServing(ctx context.Context) error {
	if _, err := m.queryRegion(ctx, m.To, regionQuery{RequireLease: true}); err != nil {
		return err
	}
	m.setStage(adminapi.Done, "%s serves the clients of %s.", m.To, m.namespace.Name)
	if m.From == "" || m.request.Force {
		return nil
	}
	if _, err := m.queryRegion(ctx, m.From, regionQuery{}); err != nil {
		m.progress.Detail += fmt.Sprintf(" %s will follow once it hears of it: %v.", m.From, err)
	}
	return nil
}
