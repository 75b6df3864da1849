// Package lease decides when a region may serve a namespace that has the policy autoFailover, and when it
// is to replace that namespace's home. It does no I/O and reads no clock: each broker runs one [Machine],
// and hands it the time, its region's catalog and the other brokers' messages.
//
// As in Raft, a machine is both a voter (voter.go) and a candidate that asks for votes (candidate.go). From the replies it
// also learns which regions are alive, and so when to start a new term (decisions.go).
//
// The catalog names each namespace's home, by numbered terms. It is only eventually consistent, so safety
// does not rest on it, but on three rules:
//
//   - A broker serves only while it holds unexpired votes from a majority of the regions.
//   - A region's unexpired votes for a namespace are all for one region, whichever of its brokers gave them.
//   - Any two majorities share a region, also while regions are added and retired.
//
// Votes are never stored. A broker that starts gives none until any that it may have forgotten have expired.
// Times on different nodes are never compared. Their clocks must only run at rates within 2% of each other.
package lease

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/policy"
)

const (
	// MaxLease is the longest that a vote lasts, and so how long a broker waits out the votes that it cannot know of.
	MaxLease = 4 * time.Second
	// Interval is the time between two rounds of requests, and between two reads of the catalog.
	Interval = 200 * time.Millisecond

	// A candidate takes one part in driftMargin off each vote.
	driftMargin = 50
	// voteExpiryWait is long enough on this node's clock for any vote to have expired.
	voteExpiryWait = MaxLease + MaxLease/driftMargin
	// A broker that has not read the catalog for staleAfter has lost its region's metadata, and cannot serve.
	staleAfter = 1500 * time.Millisecond
	// A region is within reach for reachFor after a request that it answered. What it said holds for freshFor.
	reachFor, freshFor = 2 * time.Second, time.Second
	// lateAfter is a silence that one lost message does not explain.
	lateAfter = 3*Interval + Interval/2
	// maxNormalSilence leaves time for word of the home to come by way of a third region.
	maxNormalSilence = 1500 * time.Millisecond
	// maxContacts is how many brokers of each region are asked, so that the loss of one goes unnoticed.
	maxContacts = 3
)

// Time is a reading of one node's monotonic clock.
type Time = time.Duration

// never is before every reading, and far enough from the lowest to be subtracted.
const never = Time(-1 << 60)

// Address names a broker. With no Node, it is any broker of the region.
type Address struct{ Region, Node string }

// View is the outcome of a linearizable read of a region's metadata.
type View struct {
	Terms map[string]policy.Term // by namespace
	// Regions are those that have not been retired, sorted.
	Regions []string
	// Brokers are all of this region, dead or alive.
	Brokers []string
}

// rule is a safety rule of the protocol. The simulation disables each in turn, to show that it is needed.
type rule int

const (
	_ rule = iota
	countFromRequest
	allowForDrift
	countViewAge
	waitAfterStart
	waitForOwnVotes
	waitForOtherBrokers
	doubtAfterGap
	dropReleasedVotes
	refuseEarlierTerms
	needBothMajorities
	needMajorityToMove
	stopWithoutMetadata
)

// majorityOf reports whether enough of the regions agree. Retiring all the others does not make one region enough.
func majorityOf(regions []string, agrees func(region string) bool) bool {
	count := 0
	for _, region := range regions {
		if agrees(region) {
			count++
		}
	}
	return count >= max(2, len(regions)/2+1)
}

// majority is majorityOf for the voters of one namespace. While they differ from the present regions, it takes one of both lists.
func (m *Machine) majority(t policy.Term, agrees func(region string) bool) bool {
	oneList := len(t.Voters) == 0 || slices.Equal(t.Voters, m.view.Regions) || m.disabledRule == needBothMajorities
	return majorityOf(m.view.Regions, agrees) && (oneList || majorityOf(t.Voters, agrees))
}

// digestOf stands for a list in messages. It is never zero.
func digestOf[T any](list []T) uint64 {
	sum := sha256.Sum256(fmt.Append(nil, list))
	return binary.BigEndian.Uint64(sum[:]) | 1
}

var messageFormat = stored.Format{Name: "lease message", Version: 1}

// Message is a request or a reply. It may be lost, late, repeated or out of order.
type Message struct {
	Request *Request `json:"request,omitempty"`
	Reply   *Reply   `json:"reply,omitempty"`
}

type Envelope struct {
	To Address
	Message
}

// Round names one round of a broker's requests.
type Round struct {
	// Boot is new each time the broker starts.
	Boot uint64 `json:"boot"`
	Sent Time   `json:"sent"`
}

// Claim asks for a vote on one namespace.
type Claim struct {
	Namespace string        `json:"namespace"`
	Term      int           `json:"term"`
	Lease     time.Duration `json:"lease"`
}

// Request asks for votes on all the namespaces whose home is its sender's region, and gives up those on any other.
type Request struct {
	Round
	// Digest is that of the claims, which are left out once the receiver has them.
	Digest  uint64   `json:"digest"`
	Claims  []Claim  `json:"claims,omitempty"`
	Regions []string `json:"regions"`
}

// Reply gives votes, and says how its sender finds the other regions.
type Reply struct {
	Round
	// Digest is that of the request's claims, or zero if the sender lacks them and so gives no vote.
	Digest uint64 `json:"digest"`
	// Refused has the places in the claims of those that get no vote.
	Refused []int `json:"refused,omitempty"`
	// Spent is how much shorter than was asked each vote is.
	Spent time.Duration `json:"spent"`
	// Age is that of the sender's view.
	Age     time.Duration `json:"age"`
	Regions []string      `json:"regions"`
	// Silent says how long each other region has not answered. It is nil if the sender reaches no majority.
	Silent map[string]time.Duration `json:"silent,omitempty"`
	// Homes is a digest of the sender's homes, or zero if it may have an unexpired vote for another region than those.
	Homes uint64 `json:"homes,omitempty"`
	// Contacts are the brokers of its region that are to be asked.
	Contacts []string `json:"contacts,omitempty"`
}

func (m Message) Encode() []byte { return messageFormat.Marshal(m) }

func Decode(data []byte) (m Message, err error) {
	if err := messageFormat.Unmarshal(data, &m); err != nil {
		return m, err
	}
	if (m.Request == nil) == (m.Reply == nil) || m.Reply != nil && m.Reply.Spent < 0 {
		return m, errors.New("the lease message is neither a request nor a reply")
	}
	return m, nil
}
