package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
)

// securedDeployment is what `geminga init` writes, and the nodes that run it.
type securedDeployment struct {
	t     *testing.T
	dir   string
	token string
	roots *x509.CertPool
	nodes []*securedNode
}

type securedNode struct {
	*daemon
	name                     string
	pulsar, https, node, geo string
}

func initSecured(t *testing.T, nodesEach int, regions ...string) *securedDeployment {
	d := &securedDeployment{t: t, dir: filepath.Join(t.TempDir(), "a deployment"), roots: x509.NewCertPool()}
	args := []string{"init", "--dir", d.dir, "--regions", strings.Join(regions, ","), "--nodes", fmt.Sprint(nodesEach)}
	for i := range len(regions) * nodesEach {
		block, err := ports.ClaimAny()
		check(t, err)
		t.Cleanup(block.Release)
		for j, door := range []string{"pulsar", "https", "node", "geo"} {
			args = append(args, fmt.Sprintf("--%s-port=%d", door, block.First+j))
		}
		at := func(j int) string { return ports.Address(block.First + j) }
		d.nodes = append(d.nodes, &securedNode{nil, fmt.Sprint(regions[i/nodesEach], "-", i%nodesEach+1), at(0), at(1), at(2), at(3)})
	}
	run(t, geminga(t, args...), "").succeeds()
	d.token = strings.TrimSpace(d.read("admin", "token"))
	d.roots.AppendCertsFromPEM([]byte(d.read("admin", "ca.pem")))
	return d
}

func (d *securedDeployment) path(parts ...string) string {
	return filepath.Join(d.dir, filepath.Join(parts...))
}

func (d *securedDeployment) read(parts ...string) string {
	text, err := os.ReadFile(d.path(parts...))
	check(d.t, err)
	return string(text)
}

func (d *securedDeployment) start(nodes ...*securedNode) {
	for _, n := range nodes {
		n.daemon = launch(d.t, geminga(d.t, "serve", "--config", d.path(n.name, "geminga.yaml"), "--log-level", "debug", "--set", "storage.diskReserve=16MiB"))
	}
	for _, n := range nodes {
		n.awaitWords("serves clients at pulsar+ssl://" + n.pulsar + " and the admin API at https://" + n.https + "\n")
	}
}

func (n *securedNode) awaitWords(words string) {
	n.await(func() error { return equal(n.name+" has said "+words, strings.Contains(n.printed(), words), true) })
}

// command runs one that talks to a node, trusting the deployment's CA.
func (d *securedDeployment) command(input string, args ...string) result {
	return run(d.t, geminga(d.t, append(args, "--tls-ca", d.path("admin", "ca.pem"))...), input)
}

func (d *securedDeployment) certs(args ...string) {
	run(d.t, geminga(d.t, append([]string{"certs", "--authority", d.path("authority")}, args...)...), "").succeeds()
}

func (d *securedDeployment) client(url string, credentials pulsar.Authentication) pulsar.Client {
	client, err := pulsar.NewClient(pulsar.ClientOptions{
		URL: url, Authentication: credentials, TLSTrustCertsFilePath: d.path("admin", "ca.pem"), TLSValidateHostname: true,
		OperationTimeout: patience, Logger: log.DefaultNopLogger(),
	})
	check(d.t, err)
	d.t.Cleanup(client.Close)
	return client
}

// cross sends a message at one node, and waits for it at another.
func (d *securedDeployment) cross(from, to *securedNode, topic string) {
	d.t.Helper()
	token, topic := pulsar.NewAuthenticationToken(d.token), "persistent://public/global/"+topic
	reading, writing := d.client("https://"+to.https, token), d.client("pulsar+ssl://"+from.pulsar, token)
	defer reading.Close()
	defer writing.Close()
	consumer, err := reading.Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "s"})
	check(d.t, err)
	producer, err := writing.CreateProducer(pulsar.ProducerOptions{Topic: topic})
	check(d.t, err)
	_, err = producer.Send(deadline(d.t), &pulsar.ProducerMessage{Payload: []byte(topic)})
	check(d.t, err)
	message, err := consumer.Receive(deadline(d.t))
	check(d.t, err)
	check(d.t, equal("the payload", string(message.Payload()), topic))
}

// ask returns the status of an admin call, and the serial number of the certificate that it was served with.
func (d *securedDeployment) ask(n *securedNode, token string) (status int, serial string) {
	request, err := http.NewRequestWithContext(deadline(d.t), http.MethodGet, "https://"+n.https+"/admin/v2/tenants", nil)
	check(d.t, err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := (&http.Transport{TLSClientConfig: &tls.Config{RootCAs: d.roots}, DisableKeepAlives: true}).RoundTrip(request)
	check(d.t, err)
	defer response.Body.Close()
	return response.StatusCode, response.TLS.PeerCertificates[0].SerialNumber.String()
}

// answer says something on a port, over TLS if there is a config, and returns the first bytes that come back.
func (d *securedDeployment) answer(address string, config *tls.Config, skipLine bool, opening string) string {
	conn, err := net.Dial("tcp", address)
	check(d.t, err)
	defer conn.Close()
	check(d.t, conn.SetDeadline(time.Now().Add(patience)))
	for b := []byte{0}; skipLine && b[0] != '\n'; {
		_, err := conn.Read(b)
		check(d.t, err)
	}
	if config != nil {
		conn = tls.Client(conn, config)
	}
	_, _ = io.WriteString(conn, opening)
	text := make([]byte, 2)
	_, _ = io.ReadFull(conn, text)
	return string(text)
}

func (d *securedDeployment) presenting(folder string) *tls.Config {
	pair, err := tls.LoadX509KeyPair(d.path(folder, "cert.pem"), d.path(folder, "key.pem"))
	check(d.t, err)
	return &tls.Config{RootCAs: d.roots, ServerName: "127.0.0.1", Certificates: []tls.Certificate{pair}}
}

func TestWhatInitWritesRunsSecured(t *testing.T) {
	t.Parallel()
	d := initSecured(t, 1, "us-west", "eu-central", "ap-south")
	us, eu, ap := d.nodes[0], d.nodes[1], d.nodes[2]
	d.start(d.nodes...)
	d.cross(us, ap, "first")
	d.grantsCross(us, ap)
	shown := strings.Join(strings.Fields(d.admin(us, "clusters", "get", "ap-south")), "")
	check(t, equal("the TLS URL is in "+shown, strings.Contains(shown, `"brokerServiceUrl":"","brokerServiceUrlTls":"pulsar+ssl://`+ap.pulsar), true))

	// The commands get in by token and by certificate, and strangers do not.
	d.certs("client", "admin", "-o", d.path("client"))
	byToken := []string{"--token-file", d.path("admin", "token")}
	byCertificate := []string{"--tls-cert", d.path("client", "cert.pem"), "--tls-key", d.path("client", "key.pem")}
	other := initSecured(t, 1, "us-west")
	for i, url := range []string{"https://" + us.https, "pulsar+ssl://" + us.pulsar} {
		produce := []string{"produce", fmt.Sprint("lines", i), "--url", url}
		d.command("a\n", append(produce, byToken...)...).succeeds()
		d.command("b\n", append(produce, byCertificate...)...).succeeds()
		got := d.command("", append([]string{"consume", produce[1], "--url", url, "-s", "s", "-n", "2"}, byToken...)...).succeeds()
		check(t, equal("the lines", got, "a\nb\n"))
		d.command("x\n", produce...).fails(1, "credentials")
		d.command("x\n", append(produce, "--token", other.token)...).fails(1, "not signed by a key")
		other.command("x\n", append(produce, byToken...)...).fails(1, "is not trusted")
	}
	d.command("", append([]string{"drain", us.name, "--undo", "--url", "https://" + us.https}, byToken...)...).succeeds()
	d.command("", "drain", us.name, "--undo", "--url", "https://"+us.https).fails(1, "credentials")
	d.command("x\n", "produce", "t", "--url", "http://"+us.https).fails(1, "needs TLS")

	foreign := other.presenting(us.name)
	foreign.RootCAs = d.roots
	for who, config := range map[string]*tls.Config{
		"no TLS": nil, "no certificate": {RootCAs: d.roots, ServerName: "127.0.0.1"}, "a client": d.presenting("client"),
		"another CA": foreign, "another region": d.presenting(eu.name), "its own": d.presenting(us.name),
	} {
		own := who == "its own"
		check(t, errors.Join(
			equal(who+" gets a service", d.answer(us.node, config, false, "GEMINGA/1 metadata us-west x *\n") == "OK", own),
			equal(who+" reaches Raft", d.answer(us.node, config, false, "GET /members HTTP/1.0\r\n\r\n") == "HT", own),
			equal(who+" reaches NATS", d.answer(us.geo, config, true, "CONNECT {\"verbose\":false}\r\nPING\r\n") == "PO", own || who == "another region"),
		))
	}

	// A half-written certificate changes nothing, and a renewed one is served with no restart.
	_, before := d.ask(us, d.token)
	whole := d.read(us.name, "cert.pem")
	check(t, os.WriteFile(d.path(us.name, "cert.pem"), []byte(whole[:len(whole)/2]), 0o600))
	us.awaitWords("is cut short")
	_, serial := d.ask(us, d.token)
	check(t, equal("the serial number", serial, before))
	check(t, os.WriteFile(d.path(us.name, "cert.pem"), []byte(whole), 0o600))
	d.certs("renew", d.path(us.name))
	us.await(func() error {
		_, serial := d.ask(us, d.token)
		return equal("the certificate is new", serial != before, true)
	})

	// Restarted with its peers down, a region boots and tells callers apart, and links again when one returns.
	for _, n := range d.nodes {
		check(t, n.Stop(patience))
		if text := n.printed(); strings.Contains(text, d.token) || strings.Contains(text, other.token) || strings.Contains(text, "PRIVATE KEY") {
			t.Errorf("the log of %s holds a secret", n.name)
		}
	}
	d.start(eu)
	for token, want := range map[string]int{d.token: http.StatusOK, other.token: http.StatusUnauthorized, "": http.StatusUnauthorized} {
		status, _ := d.ask(eu, token)
		check(t, equal("the status", status, want))
	}
	d.cross(eu, eu, "alone")
	d.start(us)
	d.cross(us, eu, "again")
}

func TestASecuredRegionOfThreeNodesOutlivesARenewal(t *testing.T) {
	t.Parallel()
	d := initSecured(t, 3, "west")
	d.start(d.nodes...)
	d.cross(d.nodes[0], d.nodes[1], "before")
	for _, n := range d.nodes {
		d.certs("renew", d.path(n.name))
	}
	for _, n := range d.nodes {
		n.awaitWords("reloaded certificates")
		forRaft := d.read("data", n.name, "metadata", "tls", "node.pem")
		check(t, equal("Raft dials with the new certificate", strings.HasPrefix(forRaft, d.read(n.name, "cert.pem")), true))
	}
	// The others must dial this one anew, and then need it for their majority.
	check(t, d.nodes[2].Stop(patience))
	d.start(d.nodes[2])
	check(t, d.nodes[0].Stop(patience))
	d.cross(d.nodes[1], d.nodes[2], "after")
}

func TestCommandsCheckEachNodeAgainstItsOwnName(t *testing.T) {
	t.Parallel()
	d := initSecured(t, 1, west, eu)
	asked, serving := d.nodes[0], d.nodes[1]
	// Only the first has the name localhost.
	check(t, errors.Join(os.Remove(d.path(serving.name, "cert.pem")), os.Remove(d.path(serving.name, "key.pem")), os.Remove(d.path(serving.name, "ca.pem"))))
	d.certs("node", serving.name, "--region", eu, "--hosts", "127.0.0.1", "-o", d.path(serving.name))
	check(t, os.WriteFile(d.path(serving.name, "ca.pem"), []byte(d.read("admin", "ca.pem")), 0o644))
	d.start(d.nodes...)
	eventually(t, func() error {
		moved := d.command("", "failover", "public/global", "--from", west, "--to", eu, "--url", "https://"+asked.https, "--token", d.token)
		return equal("the exit code after "+moved.stdout+moved.stderr, moved.code, 0)
	})
	produce := func(n *securedNode) result {
		return d.command("hello\n", "produce", "public/global/named", "--url", "pulsar+ssl://"+strings.Replace(n.pulsar, "127.0.0.1", "localhost", 1), "--token", d.token)
	}
	produce(asked).succeeds()
	produce(serving).fails(1, "localhost")
}
