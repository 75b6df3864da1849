package dispatch

// About what the broker spends on a client including its connection's record of it, and on each of its parts, in bytes.
const (
	clientCost   = 1536
	propertyCost = 64
	rangeCost    = 32
)

// Footprint returns about how many bytes of memory a producer or a consumer of this name takes.
func (c Client) Footprint(name string) int64 {
	return clientCost + int64(len(name)) + PropertiesFootprint(c.Properties)
}

// PropertiesFootprint returns about how many bytes of memory properties take.
func PropertiesFootprint(properties map[string]string) (bytes int64) {
	for key, value := range properties {
		bytes += propertyCost + int64(len(key)+len(value))
	}
	return bytes
}

// Footprint returns about how many bytes of memory the consumer will take.
func (o ConsumerOptions) Footprint() int64 {
	return o.Client.Footprint(o.Name) + rangeCost*int64(len(o.Keys.Ranges))
}

// ConsumersFootprint returns about how many bytes of memory the present consumers take.
func (s *Subscription) ConsumersFootprint() (bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.core.members {
		bytes += m.consumer.client.Footprint(m.name)
		if view := m.consumer.view; view != nil {
			bytes += view.Footprint()
		}
	}
	return bytes + rangeCost*int64(len(s.core.ranges))
}
