package e2e

import (
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"google.golang.org/protobuf/encoding/protowire"

	local "github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/proxy"
)

const singleAddress = "GEMINGA_BROKER_SINGLE_ADDRESS=true"

func startBalancer(t testing.TB, targets ...string) *proxy.Balancer {
	balancer, err := proxy.StartBalancer(net.IPv4(127, 0, 0, 1), targets...)
	check(t, err)
	t.Cleanup(balancer.Close)
	return balancer
}

// hiddenRegion is a secured region of three nodes. Nothing listens at the client addresses that they advertise, so
// whatever works has come through the one port of its balancer.
type hiddenRegion struct {
	*securedDeployment
	ports    []string // where each node does listen
	balancer *proxy.Balancer
	web      *http.Client
}

func startHiddenRegion(t *testing.T) *hiddenRegion {
	skipIfShort(t)
	reserveNodes(t, []string{"--regions", west, "--nodes", "3"})
	ports := claimAddresses(t)
	r := &hiddenRegion{securedDeployment: initSecured(t, 3, west), ports: ports[:3]}
	r.balancer = startBalancer(t, r.ports...)
	r.web = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: r.roots}, DisableKeepAlives: true}}
	r.start(0, 1, 2)
	return r
}

func (r *hiddenRegion) start(nodes ...int) {
	for _, i := range nodes {
		r.nodes[i].daemon = launch(r.t, geminga(r.t, "serve", "--config", r.path(r.nodes[i].name, "geminga.yaml"), "--set", "storage.diskReserve=16MiB",
			"--set", "broker.singleAddress=true", "--set", "listen.pulsarTLS="+r.ports[i], "--set", "listen.https=127.0.0.1:0"))
	}
	for _, i := range nodes {
		r.nodes[i].awaitWords("serves clients at")
	}
}

// as returns a source of stock clients with a service URL of that scheme.
func (r *hiddenRegion) as(t testing.TB, scheme string, credentials pulsar.Authentication) node {
	return node{Pulsar: scheme + "://" + r.balancer.Address(), t: t, options: &pulsar.ClientOptions{
		Authentication: credentials, TLSTrustCertsFilePath: r.path("admin", "ca.pem"), TLSValidateHostname: true, OperationTimeout: patience,
	}}
}

func (r *hiddenRegion) asAdmin(t testing.TB, scheme string) node {
	return r.as(t, scheme, pulsar.NewAuthenticationToken(r.token))
}

func (r *hiddenRegion) run(t testing.TB, input, words string) result {
	args := append(strings.Fields(words), "--token-file", r.path("admin", "token"), "--tls-ca", r.path("admin", "ca.pem"))
	cmd := geminga(t, args...)
	cmd.Env = append(os.Environ(), "GEMINGA_URL=https://"+r.balancer.Address())
	return run(t, cmd, input)
}

// call makes an admin call at an address, again while the region is between owners.
func (r *hiddenRegion) call(t testing.TB, address, method, path, body string) (answer []byte) {
	t.Helper()
	within(t, patience, pollSlow, func() error {
		request, err := http.NewRequestWithContext(deadline(t), method, "https://"+address+path, strings.NewReader(body))
		check(t, err)
		request.Header.Set("Authorization", "Bearer "+r.token)
		response, err := r.web.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		answer, err = io.ReadAll(response.Body)
		if response.StatusCode == http.StatusServiceUnavailable {
			return fmt.Errorf("%s %s: %s", method, path, answer)
		} else if response.StatusCode >= http.StatusMultipleChoices {
			t.Fatalf("%s %s: %s: %s", method, path, response.Status, answer)
		}
		return err
	})
	return answer
}

func (r *hiddenRegion) admin(t testing.TB, method, path, body string) []byte {
	t.Helper()
	return r.call(t, r.balancer.Address(), method, "/admin/v2/"+path, body)
}

func (r *hiddenRegion) stats(t testing.TB, topic string) (stats utils.TopicStats) {
	check(t, json.Unmarshal(r.admin(t, http.MethodGet, "persistent/"+topic+"/stats", ""), &stats))
	return stats
}

// owner returns the index of a topic's owner, and of another node.
func (r *hiddenRegion) owner(t testing.TB, topic string) (owner, other int) {
	t.Helper()
	r.call(t, r.balancer.Address(), http.MethodGet, "/lookup/v2/topic/persistent/"+topic, "")
	bundle := r.call(t, r.balancer.Address(), http.MethodGet, "/lookup/v2/topic/persistent/"+topic+"/bundle", "")
	eventually(t, func() error {
		owner = slices.IndexFunc(r.nodes, func(n *securedNode) bool {
			return n.Alive() && bytes.Contains(r.admin(t, http.MethodGet, "brokers/"+west+"/"+n.name+"/ownedNamespaces", ""),
				fmt.Append(nil, topic[:strings.LastIndex(topic, "/")+1], string(bundle)))
		})
		return equal(topic+" has an owner", owner >= 0, true)
	})
	return owner, (owner + 1) % len(r.nodes)
}

// relayed makes a topic, and has the balancer lead to a node that does not own it.
func (r *hiddenRegion) relayed(t testing.TB, topic string) (owner, relay int) {
	t.Helper()
	r.admin(t, http.MethodPut, "persistent/"+topic, "")
	owner, relay = r.owner(t, topic)
	r.balancer.Lead(r.ports[relay])
	t.Cleanup(func() { r.balancer.Lead(r.ports...) })
	return owner, relay
}

func (r *hiddenRegion) metric(t testing.TB, node int, name string) string {
	return string(regexp.MustCompile(`(?m)^` + name + `\S* (\S+)$`).FindSubmatch(r.call(t, r.ports[node], http.MethodGet, "/metrics", ""))[1])
}

// expectThrough checks that a topic's owner sees each client at the address that it had when it left the balancer.
func expectThrough(t testing.TB, balancer *proxy.Balancer, stats utils.TopicStats) {
	t.Helper()
	var addresses []string
	for _, producer := range stats.Publishers {
		addresses = append(addresses, producer.Address)
	}
	for _, s := range stats.Subscriptions {
		for _, consumer := range s.Consumers {
			addresses = append(addresses, consumer.Address)
		}
	}
	if len(addresses) == 0 || slices.ContainsFunc(addresses, func(address string) bool { return !balancer.Carried(address) }) {
		t.Fatalf("the clients are at %v, which are not all the balancer's", addresses)
	}
}

func TestOnePortServesAWholeRegion(t *testing.T) {
	t.Parallel()
	r := startHiddenRegion(t)
	r.admin(t, http.MethodPut, "namespaces/public/exact", `{"deduplicationEnabled": true}`)

	for _, scheme := range []string{"pulsar+ssl", "https"} {
		t.Run("partitions over "+scheme, func(t *testing.T) { r.checkPartitions(t, scheme) })
		t.Run("every command over "+scheme, func(t *testing.T) { r.checkCommands(t, scheme) })
	}
	t.Run("certificates and permissions", r.checkPermissions)
	t.Run("a token that expires", r.checkRefresh)
	t.Run("a client that is cut off", r.checkCutOff)
	t.Run("the region's own address", r.checkRegionAddress)
	t.Run("the command line and WebSocket", r.checkTools)
	t.Run("a broker of another region", r.checkForeignBroker)
	t.Run("faults", r.checkFaults)
}

func (r *hiddenRegion) checkPartitions(t *testing.T, scheme string) {
	topic, clients := "public/default/spread-"+scheme[:4], r.asAdmin(t, scheme)
	r.admin(t, http.MethodPut, "persistent/"+topic+"/partitions", "12")
	client := clients.client() // one for both, so that they share connections
	consumer, err := client.Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription, AckWithResponse: true})
	check(t, err)
	producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	check(t, err)
	sent := map[string][]byte{}
	for i := range 120 {
		payload := make([]byte, []int{1, 900, 32 << 10, 300 << 10, 40}[i%5]+i)
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(payload)
		sent[fmt.Sprint(i)] = payload
		producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Key: fmt.Sprint(i), Payload: payload}, func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
	}
	for len(sent) > 0 {
		message, err := consumer.Receive(deadline(t))
		check(t, err)
		check(t, equal("message "+message.Key()+" is as it was sent", bytes.Equal(message.Payload(), sent[message.Key()]), true))
		check(t, consumer.Ack(message))
		delete(sent, message.Key())
	}
	for i := range 12 {
		expectThrough(t, r.balancer, r.stats(t, fmt.Sprint(topic, "-partition-", i)))
	}
	client.Close()
	for i := range r.nodes {
		eventually(t, func() error { return equal("connections left", r.metric(t, i, "geminga_relayed_connections"), "0") })
	}
}

func (r *hiddenRegion) checkCommands(t *testing.T, scheme string) {
	topic := "public/default/commands-" + scheme[:4]
	_, relay := r.relayed(t, topic)
	clients := r.asAdmin(t, scheme)
	consumer := clients.consumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription, NackRedeliveryDelay: time.Millisecond, Type: pulsar.Shared})
	producer := clients.producer(pulsar.ProducerOptions{Topic: topic})
	check(t, equal("connections that are relayed", r.metric(t, relay, "geminga_relayed_connections"), "2"))
	receive := func(want string) pulsar.Message {
		t.Helper()
		message, err := consumer.Receive(deadline(t))
		check(t, err)
		check(t, equal("the message", string(message.Payload()), want))
		return message
	}
	// A message with a schema of its own has that registered at the owner first.
	id, err := producer.Send(deadline(t), &pulsar.ProducerMessage{Value: "typed", Schema: pulsar.NewStringSchema(nil)})
	check(t, err)
	consumer.Nack(receive("typed"))
	check(t, consumer.Ack(receive("typed")))
	check(t, consumer.SeekByTime(time.Unix(1, 0)))
	receive("typed")
	last, err := consumer.GetLastMessageIDs()
	check(t, err)
	check(t, equal("the last entry", last[0].EntryID(), id.EntryID()))
	_, err = clients.client().Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription})
	check(t, equal(fmt.Sprint("the owner's refusal is in ", err), strings.Contains(fmt.Sprint(err), "ConsumerBusy"), true))
	check(t, consumer.Unsubscribe())
	producer.Close()
	stats := r.stats(t, topic)
	check(t, equal("producers and subscriptions left", len(stats.Publishers)+len(stats.Subscriptions), 0))
}

func (r *hiddenRegion) checkPermissions(t *testing.T) {
	const topic, grant = "public/default/guarded", "persistent/public/default/guarded/permissions/clerk"
	r.relayed(t, topic)
	r.certs("client", "clerk", "-o", r.path("clerk"))
	clerk := r.as(t, "pulsar+ssl", pulsar.NewAuthenticationTLS(r.path("clerk", "cert.pem"), r.path("clerk", "key.pem")))
	r.admin(t, http.MethodPost, grant, `["produce"]`)
	_, err := clerk.producer(pulsar.ProducerOptions{Topic: topic}).Send(deadline(t), &pulsar.ProducerMessage{})
	check(t, err)
	_, err = clerk.client().Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription})
	check(t, equal(fmt.Sprint("the clerk is named in ", err), strings.Contains(fmt.Sprint(err), `role "clerk" may not consume`), true))
	r.admin(t, http.MethodDelete, grant, "")
	eventually(t, func() error { return equal("producers without a grant", len(r.stats(t, topic).Publishers), 0) })
}

func (r *hiddenRegion) checkRefresh(t *testing.T) {
	const topic = "public/default/refreshed"
	r.relayed(t, topic)
	brief := strings.TrimSpace(run(t, geminga(t, "tokens", "create", "--private-key", r.path("authority", "token-private.pem"), "--subject", "admin", "--expiry-time", "4s"), "").succeeds())
	renewal := time.Now().Add(2 * time.Second)
	clients := r.as(t, "pulsar+ssl", pulsar.NewAuthenticationTokenFromSupplier(func() (string, error) {
		if time.Now().Before(renewal) {
			return brief, nil
		}
		return r.token, nil
	}))
	s := clients.startStream(topic)
	before := r.stats(t, topic).Publishers[0].Address
	eventually(t, func() error {
		status, _ := r.ask(&securedNode{https: r.balancer.Address()}, brief)
		return equal("the status for the first token", status, http.StatusUnauthorized)
	})
	s.advance()
	check(t, equal("the producer's connection", r.stats(t, topic).Publishers[0].Address, before))
}

// The relay must not answer for a client when the owner asks whether that is still there.
func (r *hiddenRegion) checkCutOff(t *testing.T) {
	const topic = "public/default/abandoned"
	r.relayed(t, topic)
	port, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	link := proxy.Link{Out: new(proxy.Gate), Back: new(proxy.Gate)}
	way := proxy.Start(port, r.balancer.Address(), 0, proxy.Fixed(link))
	t.Cleanup(way.Close)
	first := r.asAdmin(t, "pulsar+ssl")
	first.Pulsar = "pulsar+ssl://" + way.Address()
	first.subscribe(topic)
	link.Out.Shut()
	link.Back.Shut()
	defer link.Out.Open()
	defer link.Back.Open()
	r.asAdmin(t, "pulsar+ssl").subscribe(topic)
}

// A proxy that speaks HTTP would not carry a producer, so a lookup through one names the region's service URL.
func (r *hiddenRegion) checkRegionAddress(t *testing.T) {
	const topic = "public/default/tools"
	address := startBalancer(t, r.ports...).Address()
	r.run(t, "", "admin clusters update "+west+" --broker-url-secure pulsar+ssl://"+address).succeeds()
	for via, want := range map[string]string{"": r.balancer.Address(), "1.1 ingress": address} {
		request, err := http.NewRequestWithContext(deadline(t), http.MethodGet, "https://"+r.balancer.Address()+"/lookup/v2/topic/persistent/"+topic, nil)
		check(t, err)
		request.Header = http.Header{"Authorization": {"Bearer " + r.token}, "Via": {via}}
		response, err := r.web.Do(request)
		check(t, err)
		var found struct{ BrokerURLTLS string }
		check(t, errors.Join(json.NewDecoder(response.Body).Decode(&found), response.Body.Close()))
		check(t, equal("the broker via "+via, found.BrokerURLTLS, "pulsar+ssl://"+want))
	}
}

func (r *hiddenRegion) checkTools(t *testing.T) {
	const topic = "public/default/tools"
	r.relayed(t, topic)
	r.run(t, "one\n", "produce "+topic).succeeds()
	r.run(t, "two\n", "produce "+topic+" --url pulsar+ssl://"+r.balancer.Address()).succeeds()
	socket, _, err := websocket.Dial(deadline(t), "https://"+r.balancer.Address()+"/ws/v2/producer/persistent/"+topic, //nolint:bodyclose // Dial has closed it
		&websocket.DialOptions{HTTPClient: r.web, HTTPHeader: http.Header{"Authorization": {"Bearer " + r.token}}})
	check(t, err)
	defer func() { _ = socket.CloseNow() }()
	var receipt struct{ Result string }
	check(t, wsjson.Write(deadline(t), socket, map[string]any{"payload": []byte("three")}))
	check(t, wsjson.Read(deadline(t), socket, &receipt))
	check(t, equal("what is consumed", r.run(t, "", "consume "+topic+" -s s --count 3").succeeds(), "one\ntwo\nthree\n"))
	r.run(t, "", "admin topics stats "+topic).succeeds()
	check(t, equal("status names the last node", strings.Contains(r.run(t, "", "status").stdout, r.nodes[2].name), true))
}

// No stock client can be made to name any broker that it likes, so this CONNECT is written by hand.
func (r *hiddenRegion) checkForeignBroker(t *testing.T) {
	field := func(to []byte, number protowire.Number, value string) []byte {
		return protowire.AppendString(protowire.AppendTag(to, number, protowire.BytesType), value)
	}
	command := field([]byte{0x08, 2}, 2, string(field(field(field(nil, 3, r.token), 5, "token"), 6, claimAddresses(t)[0])))
	conn, err := tls.Dial("tcp", r.balancer.Address(), &tls.Config{RootCAs: r.roots})
	check(t, err)
	defer conn.Close()
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	sizes := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(len(command)+4)), uint32(len(command)))
	_, err = conn.Write(append(sizes, command...))
	check(t, err)
	answer, _ := io.ReadAll(conn)
	check(t, equal(fmt.Sprintf("%q is a refusal", answer), bytes.Contains(answer, []byte("is no broker of region "+west)), true))
}

func (r *hiddenRegion) checkFaults(t *testing.T) {
	const topic, plain = "public/exact/orders", "public/default/not-deduplicated"
	byPort, byHTTP := r.asAdmin(t, "pulsar+ssl"), r.asAdmin(t, "https")

	// A relay that is stopped passes on the receipts of all that it has passed on.
	_, relay := r.relayed(t, plain)
	once := byPort.startStream(plain)
	r.balancer.Lead(r.ports...)
	check(t, r.nodes[relay].Stop(patience))
	once.advance()
	once.finish().expectExact(byPort)
	r.start(relay)

	_, relay = r.relayed(t, topic)
	s := byPort.startStream(topic)
	// The Go client takes the hosts of its service URL in turn, even for the two SUBSCRIBE commands of one reconnect.
	listed := byPort
	for range 2 {
		listed.Pulsar += "," + startBalancer(t, r.ports...).Address()
	}
	followers := []*follower{byPort.follow(topic, "binary", true), byHTTP.follow(topic, "http", true), listed.follow(topic, "listed", true)}
	r.balancer.Lead(r.ports...)
	carriesOn := func(after string) {
		t.Helper()
		t.Log("after", after)
		s.advance()
		for _, f := range followers {
			f.await(s, s.sent.Load())
		}
	}
	r.nodes[relay].Kill()
	carriesOn("the relay's kill")
	r.start(relay)

	r.admin(t, http.MethodPut, "namespaces/public/exact/unload", "")
	carriesOn("the bundles have moved")

	owner, _ := r.owner(t, topic)
	r.nodes[owner].Kill()
	carriesOn("the owner's kill")
	r.start(owner)
	for _, name := range []string{"binary", "listed"} {
		shown := r.stats(t, topic).Subscriptions[name].Consumers[0].ConsumerName
		check(t, equal("the name "+shown+" has a suffix", strings.Contains(shown, "~"), false))
	}
	s.finish()
	for _, f := range followers {
		f.expectExact(s)
	}

	// A frozen owner closes nothing, and the relay answers the client's pings.
	owner, _ = r.relayed(t, topic+"-frozen")
	s = byPort.startStream(topic + "-frozen")
	check(t, syscall.Kill(r.nodes[owner].PID(), syscall.SIGSTOP))
	defer r.nodes[owner].Kill()
	s.advance()
	s.finish().expectExact(byPort)
}

func TestALimitByAddressCountsClientsWhereTheyCome(t *testing.T) {
	t.Parallel()
	const limit = 4
	_, nodes := upThree(t, singleAddress, fmt.Sprint("GEMINGA_BROKER_MAX_CONNECTIONS_PER_ADDRESS=", limit))
	// After an HTTP lookup, a client has one connection of the binary protocol.
	attach := func(n node) error {
		n.Pulsar = n.HTTP
		n.options = &pulsar.ClientOptions{OperationTimeout: patience}
		client := n.client()
		_, err := whenReady(func() (pulsar.Producer, error) {
			return client.CreateProducer(pulsar.ProducerOptions{Topic: "public/default/crowded"})
		})
		return err
	}
	// Whichever is the owner, it has more relayed connections than one address may have.
	for _, n := range nodes {
		for range limit - 1 {
			check(t, attach(n))
		}
	}
	var refused error
	for i := 0; i < 2 && refused == nil; i++ {
		client := nodes[0].client()
		if _, refused = client.TopicPartitions("public/default/crowded"); i == 0 {
			check(t, refused)
			nodes[0].options = &pulsar.ClientOptions{OperationTimeout: time.Second}
		}
	}
	check(t, equal("one more client is refused", refused != nil, true))
}

func TestClientsMoveBetweenRegionsThatEachHaveOneAddress(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	// Clients are moved into eu-central, which has three nodes to relay between.
	skipIfShort(t)
	reserveNodes(t, []string{"--regions", eu, "--nodes", "5"})
	program, err := build()
	check(t, err)
	d := &deployment{daemon: &daemon{t: t}, dir: t.TempDir()}
	running, err := local.Start(t.Context(), local.Options{
		Binary: program, Dir: d.dir, Regions: regions, Small: []string{west, south}, Nodes: new(3), BasePort: new(0), Direct: true,
		Env: []string{singleAddress}, Warnings: t.Output(),
	})
	check(t, err)
	t.Cleanup(func() { check(t, running.Close()) })
	check(t, running.Publish())
	balancers, front, hosts := map[string]*proxy.Balancer{}, map[string]node{}, map[string][]string{}
	for _, region := range regions {
		for _, n := range d.cluster(region) {
			hosts[region] = append(hosts[region], strings.TrimPrefix(n.Pulsar, "pulsar://"))
		}
		balancers[region] = startBalancer(t, hosts[region]...)
		address := balancers[region].Address()
		front[region] = node{Name: region, Pulsar: "pulsar://" + address, HTTP: "http://" + address, t: t}
		front[region].adminCommand("clusters update " + region + " --url http://" + address + " --broker-url pulsar://" + address)
	}
	for _, asked := range regions {
		for _, region := range regions {
			eventually(t, func() error {
				known := front[asked].get("/admin/v2/clusters/" + region)
				return equal(asked+" knows the address of "+region, strings.Contains(known, front[region].Pulsar), true)
			})
		}
	}
	home, overHTTP := front[west], front[west]
	overHTTP.Pulsar = home.HTTP
	home.deduplicate(movedNamespace, true)
	s := home.startStream(topic)
	movers := []*movingConsumer{
		home.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "binary", ReplicateSubscriptionState: true}, nil),
		overHTTP.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "http", ReplicateSubscriptionState: true}, nil),
	}
	servedIn := func(region string) {
		t.Helper()
		s.advance()
		for _, m := range movers {
			m.await(t, s.sent.Load())
		}
		stats := front[region].stats(topic)
		check(t, equal("producers in "+region, len(stats.Publishers), 1))
		expectThrough(t, balancers[region], stats)
	}
	servedIn(west)
	home.failover("--from us-west --to eu-central").succeeds()
	servedIn(eu)

	// A name that led to eu-central is pointed back, and keeps the connections that it has.
	name := startBalancer(t, hosts[eu]...)
	var late []*movingConsumer
	for _, scheme := range []string{"pulsar", "http"} {
		options := pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "late " + scheme, ReplicateSubscriptionState: true}
		late = append(late, node{Pulsar: scheme + "://" + name.Address(), t: t}.startMovingConsumer(options, nil))
	}
	name.Lead(hosts[west]...)
	home.failover("--from us-west --to eu-central --undo").succeeds()
	for _, m := range late {
		eventually(t, func() error {
			return equal("consumers of "+m.Subscription()+" in "+west, len(home.stats(topic).Subscriptions[m.Subscription()].Consumers), 1)
		})
		m.Close()
	}
	servedIn(west)
	s.finish()
	s.producer.Close()
	for _, m := range movers {
		m.Close()
	}
	s.expectExact(home)

	const guarded = "public/guarded"
	home.adminCommand("namespaces create " + guarded + " --clusters us-west,eu-central,ap-south")
	home.deduplicate(guarded, true)
	home.adminCommand("namespaces set-remote-acks " + guarded + " --regions 1")
	home.adminCommand("namespaces set-auto-failover " + guarded + " --regions us-west,eu-central --after 3s")
	for _, region := range regions {
		eventually(t, func() error {
			found, err := front[region].request(http.MethodGet, "/lookup/v2/topic/persistent/"+guarded+"/orders")
			return equal(fmt.Sprint("the home is in ", found, err), strings.Contains(found, home.Pulsar), true)
		})
	}
	all := strings.Join([]string{balancers[west].Address(), balancers[eu].Address(), balancers[south].Address()}, ",")
	clients := node{Pulsar: "pulsar://" + all, t: t}
	s = clients.startStream(guarded + "/orders")
	movers = []*movingConsumer{
		clients.startMovingConsumer(pulsar.ConsumerOptions{Topic: s.topic, SubscriptionName: "binary"}, nil),
		node{Pulsar: "http://" + all, t: t}.startMovingConsumer(pulsar.ConsumerOptions{Topic: s.topic, SubscriptionName: "http"}, nil),
	}
	d.fault("kill", west)
	s.advance()
	s.finish()
	for _, m := range movers {
		m.await(t, s.sent.Load())
	}
	expectThrough(t, balancers[eu], front[eu].stats(s.topic))
	s.expectExact(clients)
}
