// Package judge decides from what a drill's clients recorded whether the deployment kept its promises.
// It does no I/O. Every time in it counts from the start of the workload.
package judge

import (
	"fmt"
	"slices"
	"time"
)

// History is all that a drill did and saw.
type History struct {
	Regions   []string
	Producers []Producer
	Consumers []Consumer
	// Logs is what each region held of each topic in the end.
	Logs []Log

	Moves  []Move
	Breaks []Break
	// Postings and Cuts are what the steps are meant to have brought about.
	Postings []Posting
	Cuts     []Cut

	Changes []Change
	// Policies has, by name and then by region, the value in the end.
	Policies map[string]map[string]string
	// Ledgers has, for each region that answered, the ledgers that lack a copy in the end.
	Ledgers map[string][]int64
	// Untrimmed has, for each such region, the ledgers that should have gone by then.
	Untrimmed map[string][]int64

	// Steps has the moment at which each step began.
	Steps []time.Duration
	// Healed is when the last fault was undone, and Stopped when the producers were.
	Healed, Stopped time.Duration
	// Stalls are the waits for progress that ran out.
	Stalls []string
	// Crashes are the nodes that ended when nobody had told them to, or that logged a panic.
	Crashes []string
}

// Outcome is what a producer knows of a send.
type Outcome string

const (
	Unknown   Outcome = "unknown" // it may or may not be stored
	Receipted Outcome = "receipted"
	Failed    Outcome = "failed" // it never left the client
)

// Send is one message's fate. Done is zero if no answer came.
type Send struct {
	Sent, Done time.Duration
	Outcome    Outcome
}

// Producer is a client of the region in which it started, wherever a failover takes it.
type Producer struct {
	Name, Region, Topic string
	// Local says that its messages have replication disabled.
	Local bool
	// Sends is indexed by the messages' numbers.
	Sends []Send
}

// Message names a payload. One that no producer could have made has the number -1.
type Message struct {
	Producer string
	Number   int
}

func (m Message) String() string { return fmt.Sprintf("%s #%d", m.Producer, m.Number) }

// Read is one delivery.
type Read struct {
	Message
	At time.Duration
	// Place is the message id, and From the region that it was copied from, if any.
	Place string
	From  string `json:",omitempty"`
	// Acked is when the receipt for its ack came, if one was asked for.
	Acked time.Duration `json:",omitempty"`
}

// Consumer acks whatever it gets.
type Consumer struct {
	Name, Region, Topic string
	// Ordered says that its kind of subscription promises order.
	Ordered bool
	// Trimmed says that the topic keeps nothing that is acked. What the consumer got then stands for its region's log.
	Trimmed bool
	Reads   []Read
}

// Log is a topic as one region stores it, read from its first message.
type Log struct {
	Region, Topic string
	Reads         []Read
}

// Move is a failover. Its undo is not listed.
type Move struct {
	From, To string
	Forced   bool
}

// Break is the loss of a region whose producers went on without its memory of them: in another
// region after a forced move, or on emptied disks. The region went down between From and Until.
type Break struct {
	Region      string
	From, Until time.Duration
	Wiped       bool
}

// Span is a stretch of time. Until is zero while it lasts.
type Span struct{ From, Until time.Duration }

func (s Span) covers(from, until time.Duration) bool {
	return s.From <= from && (s.Until == 0 || until < s.Until)
}

// Posting says which region serves the clients of a region, between one move and the next.
type Posting struct {
	Region, Host string
	Span
}

// Cut is a time in which a region could send nothing to any other.
type Cut struct {
	Region string
	Span
}

// Change is a policy that a region said it had set.
type Change struct {
	Policy, Region, Value string
	// Round counts the times that all regions had been seen to agree before.
	Round int
}

// hosts returns the regions that may have served the clients of a region, that one first.
func (h *History) hosts(region string) []string {
	hosts := []string{region}
	for _, move := range h.Moves {
		if slices.Contains(hosts, move.From) && !slices.Contains(hosts, move.To) {
			hosts = append(hosts, move.To)
		}
	}
	return hosts
}

func (h *History) moved(region string) bool { return len(h.hosts(region)) > 1 }

// keepsIDs reports whether a region's consumers see one id for each message. Ids change with a move, and with a region's disks.
func (h *History) keepsIDs(region string) bool {
	return len(h.Moves) == 0 && len(h.breaks(region)) == 0
}

// breaks returns those that a region's clients may have met.
func (h *History) breaks(region string) []Break {
	hosts := h.hosts(region)
	return slices.DeleteFunc(slices.Clone(h.Breaks), func(b Break) bool { return !slices.Contains(hosts, b.Region) })
}

// caught reports whether a send was waiting for its answer when the region went down.
func (b Break) caught(s Send) bool { return s.Sent <= b.Until && (s.Done == 0 || s.Done >= b.From) }
