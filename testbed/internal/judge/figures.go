package judge

import (
	"slices"
	"time"
)

const (
	// SampleInterval is the time between two points of a timeline.
	SampleInterval = 500 * time.Millisecond
	// outageAfter is the shortest wait for a receipt that counts as time without service.
	outageAfter = time.Second
)

// Figures are what a recovery review asks for.
type Figures struct {
	Receipted int `json:"receipted"`
	Failed    int `json:"failed"`
	Unknown   int `json:"unknown"`
	// AtRisk is the most messages, as any step began, that had a receipt and of which no consumer had yet read a copy.
	// It is nil where only one region has consumers.
	AtRisk *int `json:"atRisk"`
	// Lost counts the receipted messages that are in no region, and Repeated those that some region stores more than once.
	// Both are nil if the logs could not be read back.
	Lost     *int `json:"lost"`
	Repeated *int `json:"repeated"`
	// Destroyed counts the receipted messages whose every copy the steps themselves destroyed. They are not in Lost.
	Destroyed int `json:"destroyed"`
	// Redelivered counts the deliveries of a message to a consumer after the first.
	Redelivered int `json:"redelivered"`
	// SecondsWithoutService is that of the region that had the most.
	SecondsWithoutService float64    `json:"secondsWithoutService"`
	Regions               []Timeline `json:"regions"`
}

// Timeline is how one region's clients fared.
type Timeline struct {
	Region string `json:"region"`
	// SecondsWithoutService sums the long waits for a receipt of its worst-off producer.
	SecondsWithoutService float64 `json:"secondsWithoutService"`
	// Throughput is the receipts a second in each SampleInterval.
	Throughput []int `json:"throughput"`
	// Lag is how many messages had a receipt, in any region, and were yet to reach this one's consumers.
	Lag []int `json:"lag"`
}

// Measure works out the figures of a history.
func Measure(h *History) Figures {
	t := indexHistory(h)
	var f Figures
	const never = time.Duration(1<<63 - 1)
	copied, arrived, end := map[Message]time.Duration{}, map[string]map[Message]time.Duration{}, h.Stopped
	for _, region := range h.Regions {
		arrived[region] = map[Message]time.Duration{}
	}
	for _, consumer := range h.Consumers {
		got := map[Message]bool{}
		for _, read := range consumer.Reads {
			if got[read.Message] {
				f.Redelivered++
			}
			got[read.Message] = true
			if _, known := arrived[consumer.Region][read.Message]; !known {
				arrived[consumer.Region][read.Message], end = read.At, max(end, read.At)
			}
			if at, ok := copied[read.Message]; read.From != "" && (!ok || read.At < at) {
				copied[read.Message] = read.At
			}
		}
	}
	until := func(times map[Message]time.Duration, m Message) time.Duration {
		if at, ok := times[m]; ok {
			return at
		}
		return never
	}

	samples := int(end/SampleInterval) + 1
	for _, region := range h.Regions {
		f.Regions = append(f.Regions, Timeline{Region: region, Throughput: make([]int, samples), Lag: make([]int, samples)})
	}
	risks, lost, repeated := make([]int, len(h.Steps)), 0, 0
	t.eachSend(func(p *Producer, m Message, s Send) {
		if slices.ContainsFunc(h.Regions, func(region string) bool { return len(t.places[region][m]) > 1 }) {
			repeated++
		}
		switch s.Outcome {
		case Failed:
			f.Failed++
			return
		case Unknown:
			f.Unknown++
			return
		}
		f.Receipted++
		if t.lost(p, m, s) {
			lost++
		} else if !p.Compacted && t.readBack(p.Topic, h.Regions...) && t.destroyed(p, m, s) {
			f.Destroyed++
		}
		first := min(int(s.Done/SampleInterval), samples-1)
		f.Regions[slices.Index(h.Regions, p.Region)].Throughput[first] += int(time.Second / SampleInterval)
		if p.Local || p.Compacted {
			return
		}
		// When all consumers have moved to a message's own region, none sees when it is copied.
		_, witnessed := copied[m]
		for i, at := range h.Steps {
			if s.Done <= at && at < until(copied, m) && (witnessed || len(t.holders(m)) < 2) {
				risks[i]++
			}
		}
		for _, line := range f.Regions {
			for i, last := first, min(int(until(arrived[line.Region], m)/SampleInterval), samples); i < last; i++ {
				line.Lag[i]++
			}
		}
	})
	if ReadBack(h) == nil {
		f.Lost, f.Repeated = &lost, &repeated
	}
	if len(h.Regions) > 1 && !h.AutoFailover {
		f.AtRisk = new(slices.Max(append(risks, 0)))
	}
	for _, p := range h.Producers {
		line := &f.Regions[slices.Index(h.Regions, p.Region)]
		line.SecondsWithoutService = max(line.SecondsWithoutService, outage(p, h.Stopped).Round(100*time.Millisecond).Seconds())
		f.SecondsWithoutService = max(f.SecondsWithoutService, line.SecondsWithoutService)
	}
	return f
}

func outage(p Producer, stopped time.Duration) (total time.Duration) {
	if len(p.Sends) == 0 {
		return stopped
	}
	times := []time.Duration{p.Sends[0].Sent, stopped}
	for _, s := range p.Sends {
		if s.Outcome == Receipted && s.Done < stopped {
			times = append(times, s.Done)
		}
	}
	slices.Sort(times)
	for i := 1; i < len(times); i++ {
		if gap := times[i] - times[i-1]; gap >= outageAfter {
			total += gap
		}
	}
	return total
}
