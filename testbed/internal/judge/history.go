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
	Regions []string
	// RemoteAcks says that a receipt waits for another region. AutoFailover says that all clients are served by one, the home.
	RemoteAcks, AutoFailover bool
	// Finalized says that an upgrade was finalized, which makes the ids that consumers get portable.
	Finalized bool

	Producers []Producer
	Consumers []Consumer
	// Logs is what each region held of each topic in the end.
	Logs []Log
	// Redirected has the regions that still sent their clients elsewhere in the end. What was read there is not their own.
	Redirected []string
	// Seeking says that the workload had consumers that seek.
	Seeking bool
	Seeks   []Seek
	Probes  []Probe

	Moves  []Move
	Breaks []Break
	// Assignments and Cuts are what the steps are meant to have brought about.
	Assignments []Assignment `json:"Postings"`
	Cuts        []Cut

	// Damaged is the most messages that the steps can have left without a sound copy.
	Damaged int
	// GivenUp has, by region, how many entries an operator gave up, as the command listed them.
	GivenUp map[string]int

	Statuses []Status
	Troubles []Trouble

	Changes []Change
	// Policies has, by name and then by region, the value in the end.
	Policies map[string]map[string]string
	// Ledgers has, for each region that answered, the ledgers that lack a copy in the end.
	Ledgers map[string][]int64
	// Untrimmed has, for each such region, the ledgers that should have gone by then.
	Untrimmed map[string][]int64
	// Backlogs has, for each region that answered, that of the subscription that read the compacted topic and acked it all.
	Backlogs map[string]int64

	// Steps has the moment at which each step began.
	Steps []time.Duration
	// Healed is when the last fault was undone, and Stopped when the producers were.
	Healed, Stopped time.Duration
	// Stalls are the waits for progress that ran out.
	Stalls []string
	// Watched says that the nodes' ends and logs could be seen.
	Watched bool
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
	// Place is the message id in the receipt.
	Place string `json:",omitempty"`
	Key   string `json:",omitempty"`
	// Resent is the end of the last attempt to send it again, by a producer that had restarted.
	Resent time.Duration `json:",omitempty"`
}

// Producer is a client of the region in which it started, wherever a failover takes it.
type Producer struct {
	Name, Region, Topic string
	// Local says that its messages have replication disabled.
	Local bool
	// Compacted says that its topic keeps only the latest message of each key.
	Compacted bool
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
	// Published is its publish time, in milliseconds since 1970.
	Published int64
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
	// Sought says that it seeks to an id, after which a reconnect gives it portable ids on any topic.
	Sought bool `json:",omitempty"`
	// Reader says that it keeps its own position, and acks nothing.
	Reader bool
	Reads  []Read
}

// Log is a topic as one region stores it, read from its first message.
type Log struct {
	Region, Topic string
	// Compacted says that it was read compacted.
	Compacted bool
	// Whole says that it was read to the end that it had after the last receipt. If not, what it lacks is unknown.
	Whole bool
	Reads []Read
}

// Seek is a seek to a message that a consumer had got, or to its publish time, and the first messages after it.
type Seek struct {
	Region, Topic string
	Target        Read
	ByTime        bool
	Reads         []Read
}

// Probe is a producer that was attached once, to one region. Each receipt has the time from the send.
type Probe struct {
	Region   string
	Receipts []Span
}

// Status is a region's verdict on itself. Answered is zero if there was none.
type Status struct {
	Region          string
	Asked, Answered time.Duration
	Healthy         bool
	Problems        []string `json:",omitempty"`
}

// Trouble is something that the drill knew to be wrong with a region. With no region, any one may be to blame.
type Trouble struct {
	Region, What string
	Span
}

// Move is a failover, or a change of where a service URL leads. An undo is not listed.
type Move struct {
	From, To string
	Forced   bool
	// Unfinalized says that some region still had the previous release's version.
	Unfinalized bool
}

// Break is a time after which a region's producers went on with nothing handed over: in
// another region, on emptied disks, or on a copy of its folders. It came between From and Until.
type Break struct {
	Region      string
	From, Until time.Duration
	Wiped       bool
	// Left says that the region was lost, and another took its clients.
	Left bool
	// Copied is when the copy was made that it went on from, if it did.
	Copied time.Duration
}

// Span is a stretch of time. Until is zero while it lasts.
type Span struct{ From, Until time.Duration }

func (s Span) covers(from, until time.Duration) bool {
	return s.From <= from && (s.Until == 0 || until < s.Until)
}

// Assignment says which region serves the clients of a region, between one move and the next.
type Assignment struct {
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
	if h.AutoFailover {
		return append(hosts, slices.DeleteFunc(slices.Clone(h.Regions), func(other string) bool { return other == region })...)
	}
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
	return !h.AutoFailover && len(h.Moves) == 0 && len(h.breaks(region)) == 0
}

// breaks returns those that a region's clients may have met.
func (h *History) breaks(region string) []Break {
	hosts := h.hosts(region)
	return slices.DeleteFunc(slices.Clone(h.Breaks), func(b Break) bool { return !slices.Contains(hosts, b.Region) })
}

// seamless reports whether a break may leave no trace: the survivors had all that was receipted.
func (h *History) seamless(b Break) bool { return h.RemoteAcks && b.Left && b.Copied == 0 }

// caught reports whether a send was waiting for its answer when the region went down.
func (b Break) caught(s Send) bool {
	return s.Sent <= b.Until && (s.Done == 0 || max(s.Done, s.Resent) >= b.From)
}

// undid reports whether a send may have been stored after the copy that the region went on from.
func (b Break) undid(s Send) bool {
	return b.Copied > 0 && s.Sent <= b.Until && (s.Outcome != Receipted || s.Done >= b.Copied)
}
