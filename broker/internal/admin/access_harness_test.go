package admin_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/certs/certstest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tier"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const (
	guardedNamespace = "/admin/v2/namespaces/acme/shop"
	guardedTopics    = "/admin/v2/persistent/acme/shop/"
	guardedOrders    = "persistent://acme/shop/orders"
	patsPassword     = "correct horse battery"
)

// guarded is region a with authentication, served only over TLS. Role root is a superuser, acme-admin and
// rival-admin administer acme/shop and rival/lab, and user may produce and consume in acme/shop.
type guarded struct {
	t            *testing.T
	nodes        []cluster.Member
	via          cluster.Member  // the node that is asked
	catalog      *policy.Catalog // of the last broker
	ca           *certstest.CA
	files        certs.Files
	web          *http.Transport // has no certificate
	secret       []byte
	passwordFile string
	logFile      string
}

func sure[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// startGuarded starts some brokers, and after them nodes that are none.
func startGuarded(t *testing.T, brokers, others int, configure ...func(*auth.Settings, *broker.Options)) *guarded {
	t.Helper()
	tier.Full(t)
	dir := t.TempDir()
	g := &guarded{t: t, ca: certstest.NewCA(t), secret: auth.NewSecret(), passwordFile: filepath.Join(dir, "passwords"), logFile: filepath.Join(dir, "log")}
	g.files = g.ca.Node("a")
	settings := auth.Settings{
		Tokens: auth.Tokens{SecretFile: filepath.Join(dir, "secret")}, PasswordFile: g.passwordFile, ClientCertificates: true,
		Superusers: []string{"root"}, MetricsRoles: []string{"prometheus"},
	}
	must(t, os.WriteFile(settings.Tokens.SecretFile, g.secret, 0o600),
		os.WriteFile(g.passwordFile, fmt.Appendf(nil, "pat:%s\n", sure(bcrypt.GenerateFromPassword([]byte(patsPassword), bcrypt.DefaultCost))), 0o600))
	log := sure(os.Create(g.logFile))
	t.Cleanup(func() { log.Close() })
	shared := broker.Options{Logger: slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))}
	for _, change := range configure {
		change(&settings, &shared)
	}
	shared.Auth = sure(auth.New(settings, shared.Logger))
	t.Cleanup(shared.Auth.Close)

	keys, metadata := certstest.Open(t, g.files), cluster.Metadata{Members: map[string]string{}}
	var nodes []*cluster.Node
	for i := range brokers + others {
		o, port := shared, listen(t)
		o.HTTPS, o.Metrics = tls.NewListener(listen(t), keys.Server(keys)), prometheus.NewRegistry()
		self := cluster.Member{
			Name: fmt.Sprint("n", i), Address: port.Addr().String(), HTTPS: "https://" + o.HTTPS.Addr().String(), Broker: i < brokers, Bookie: i == 0,
		}
		if self.Broker {
			o.PulsarTLS = tls.NewListener(listen(t), keys.Server(keys))
			self.PulsarTLS = "pulsar+ssl://" + o.PulsarTLS.Addr().String()
		}
		if i == 0 {
			metadata.Members[self.Name] = self.Address
		}
		o.Node = sure(cluster.Join(t.Context(), cluster.Options{Region: "a", Self: self, Listener: port, Metadata: metadata, Dir: t.TempDir(), Logger: o.Logger}))
		t.Cleanup(o.Node.Close)
		nodes, g.nodes = append(nodes, o.Node), append(g.nodes, self)
		if self.Broker {
			g.startBroker(o)
		} else {
			t.Cleanup(broker.Proxy(o))
		}
	}
	for _, node := range nodes {
		regiontest.Eventually(t, "the nodes know each other", func() bool { return len(node.Members()) == len(nodes) })
	}
	g.via, g.web = g.nodes[0], &http.Transport{TLSClientConfig: g.uncertified()}
	t.Cleanup(g.web.CloseIdleConnections)
	g.do("root", "POST /admin/v2/tenants/acme", `{"allowedClusters": ["a"], "adminRoles": ["acme-admin"]}`)
	g.do("root", "POST /admin/v2/tenants/rival", `{"allowedClusters": ["a"], "adminRoles": ["rival-admin"]}`)
	g.do("acme-admin", "POST "+guardedNamespace+"/permissions/user", `["produce", "consume"]`)
	return g
}

func (g *guarded) startBroker(o broker.Options) {
	t, ctx := g.t, g.t.Context()
	o.Storage = sure(storage.Open(ctx, storage.Options{Node: o.Node, Dir: t.TempDir(), Copies: 1, Logger: o.Logger, Metrics: o.Metrics}))
	t.Cleanup(func() { o.Storage.Close() })
	o.Catalog = sure(policy.OpenCatalog(ctx, o.Node.Store(), "a", o.Logger))
	t.Cleanup(o.Catalog.Close)
	g.catalog = o.Catalog
	must(t, o.Catalog.Seed(ctx, policy.Seed{
		Tenants:    []policy.Tenant{{Name: "acme"}, {Name: "rival"}},
		Namespaces: []policy.Namespace{{Name: names.Namespace{Tenant: "acme", Name: "shop"}}, {Name: names.Namespace{Tenant: "rival", Name: "lab"}}},
	}))
	o.Links = sure(geo.Start(ctx, geo.Options{Region: "a", Node: o.Node.Self().Name, Listen: "127.0.0.1:0", Mesh: o.Node, Catalog: o.Catalog, Metrics: o.Metrics}))
	t.Cleanup(o.Links.Close)
	server := sure(broker.Start(ctx, o))
	t.Cleanup(func() { server.Close(context.Background()) })
}

func (g *guarded) sign(c auth.Claims) string { return sure(sure(auth.ParseSecret(g.secret)).Sign(c)) }

// token returns one for a role. No role has none, and a token stands for itself.
func (g *guarded) token(who string) string {
	if who == "" || strings.HasPrefix(who, "eyJ") {
		return who
	}
	return g.sign(auth.Claims{Role: who})
}

// ownIssuer has a tenant's admin set up an issuer, and returns what makes its tokens.
func (g *guarded) ownIssuer(tenant, name string) func(role string) string {
	private, public, err := auth.NewKeyPair("ES256")
	must(g.t, err)
	g.do(tenant+"-admin", "PUT /geminga/v1/tenants/"+tenant+"/issuer", string(sure(json.Marshal(auth.Issuer{Name: name, PublicKey: string(public)}))))
	return func(role string) string {
		return sure(sure(auth.ParsePrivateKey(private)).Sign(auth.Claims{Role: role, Issuer: name}))
	}
}

// send takes a request as "METHOD path".
func (g *guarded) send(over *http.Transport, header http.Header, request, body string) (status int, answer string) {
	g.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	out := sure(http.NewRequestWithContext(g.t.Context(), method, g.via.HTTPS+path, strings.NewReader(body)))
	out.Header = header
	response, err := over.RoundTrip(out)
	must(g.t, err)
	defer response.Body.Close()
	return response.StatusCode, string(sure(io.ReadAll(response.Body)))
}

func (g *guarded) call(who, request, body string) (status int, answer string) {
	g.t.Helper()
	header := http.Header{}
	if who != "" {
		header.Set("Authorization", "Bearer "+g.token(who))
	}
	return g.send(g.web, header, request, body)
}

func (g *guarded) uncertified() *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "127.0.0.1"}
	config.RootCAs.AppendCertsFromPEM(sure(os.ReadFile(g.files.CA)))
	return config
}

func (g *guarded) expect(who, request, body string, status int) string {
	g.t.Helper()
	got, answer := g.call(who, request, body)
	if got != status {
		g.t.Fatalf("%s as %.20q: got %d %s, want %d", request, who, got, answer, status)
	}
	return answer
}

func (g *guarded) do(who, request, body string) {
	g.t.Helper()
	g.expect(who, request, body, http.StatusNoContent)
}

// clientOf with an HTTPS URL is not for parallel tests: the client puts its certificates into the process's
// default transport, and would reuse the connections of the client before it.
func (g *guarded) clientOf(url string, credentials pulsar.Authentication) pulsar.Client {
	if strings.HasPrefix(url, "https:") {
		http.DefaultClient.CloseIdleConnections()
	}
	client := sure(regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{
		URL: url, Authentication: credentials, TLSTrustCertsFilePath: g.files.CA, TLSValidateHostname: true, Logger: pulsarlog.DefaultNopLogger(),
	}))
	g.t.Cleanup(client.Close)
	return client
}

func (g *guarded) client(who string) pulsar.Client {
	return g.clientOf(g.via.PulsarTLS, pulsar.NewAuthenticationToken(g.token(who)))
}

func (g *guarded) publish(client pulsar.Client, topic string) error {
	producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	if err != nil {
		return err
	}
	defer producer.Close()
	_, err = producer.Send(g.t.Context(), &pulsar.ProducerMessage{Payload: []byte("hello")})
	return err
}

// line is a connection that sends only what a test tells it.
type line struct {
	t      *testing.T
	socket net.Conn
	frames *wire.Reader
}

func (g *guarded) dial() *line {
	socket := sure(tls.Dial("tcp", strings.TrimPrefix(g.via.PulsarTLS, "pulsar+ssl://"), g.uncertified()))
	g.t.Cleanup(func() { socket.Close() })
	must(g.t, socket.SetDeadline(time.Now().Add(time.Minute)))
	return &line{g.t, socket, wire.NewReader(socket, 1<<20)}
}

func connectWith(method, secret string) *pb.Connect {
	connect := &pb.Connect{Protocol: new(int32(21)), Features: &pb.Connect_Features{RefreshesCredentials: new(true)}}
	if secret != "" {
		connect.Method, connect.Secret = &method, []byte(secret)
	}
	return connect
}

func (g *guarded) signIn(who string) *line {
	g.t.Helper()
	l := g.dial()
	l.send(pb.Kind_CONNECT, connectWith(auth.Token, g.token(who)))
	l.expect("CONNECTED")
	return l
}

// send leaves a closed connection for the next read to find.
func (l *line) send(kind pb.Kind, body proto.Message) {
	var message []byte
	if kind == pb.Kind_SEND {
		metadata := sure(proto.Marshal(&pb.Metadata{Producer: new("p"), Sequence: new(uint64(1)), PublishTime: new(int64(1))}))
		message = wire.AppendChecksummed(nil, append([]byte{0, 0, 0, byte(len(metadata))}, metadata...))
	}
	_, _ = l.socket.Write(wire.AppendFrame(nil, kind, body, message))
}

// next returns the code of a failure, the kind of any other frame but PING, or "closed".
func (l *line) next() string {
	l.t.Helper()
	frame, err := l.frames.Next()
	if os.IsTimeout(err) {
		l.t.Fatal("nothing arrived")
	} else if err != nil {
		return "closed"
	}
	if frame.Kind == pb.Kind_PING {
		l.send(pb.Kind_PONG, nil)
		return l.next()
	}
	reply, mayFail := map[pb.Kind]interface {
		proto.Message
		GetCode() pb.Code
		GetReason() string
	}{
		pb.Kind_ERROR: &pb.Failure{}, pb.Kind_GET_SCHEMA_RESPONSE: &pb.Failure{},
		pb.Kind_GET_OR_CREATE_SCHEMA_RESPONSE: &pb.Failure{}, pb.Kind_CONSUMER_STATS_RESPONSE: &pb.Failure{},
		pb.Kind_LOOKUP_RESPONSE: &pb.LookupReply{}, pb.Kind_PARTITIONED_METADATA_RESPONSE: &pb.PartitionsReply{}, pb.Kind_ACK_RESPONSE: &pb.AckReply{},
		pb.Kind_SCALABLE_TOPIC_UPDATE: &pb.LayoutUpdate{}, pb.Kind_SCALABLE_TOPIC_SUBSCRIBE_RESPONSE: &pb.Failure{},
		pb.Kind_WATCH_SCALABLE_TOPICS_UPDATE: &pb.ScalableTopicsRefused{}, pb.Kind_WATCH_TC_ASSIGNMENTS_UPDATE: &pb.CoordinatorsRefused{},
	}[frame.Kind]
	if mayFail && frame.Decode(reply) == nil && reply.GetReason() != "" {
		return reply.GetCode().String()
	}
	return frame.Kind.String()
}

func (l *line) expect(want string) {
	l.t.Helper()
	if got := l.next(); got != want {
		l.t.Fatalf("got %s, want %s", got, want)
	}
}

// Producers, consumers and requests all have this id.
var sole = new(uint64(1))

func producing(topic string) *pb.OpenProducer {
	return &pb.OpenProducer{Topic: &topic, Producer: sole, Request: sole}
}

func subscribing(topic, subscription string) *pb.Subscribe {
	return &pb.Subscribe{
		Topic: &topic, Subscription: &subscription, Mode: pb.Subscribe_SHARED.Enum(), Consumer: sole, Request: sole, FromEarliest: new(true),
	}
}
