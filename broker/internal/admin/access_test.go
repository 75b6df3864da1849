package admin_test

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func (g *guarded) receive(consumer pulsar.Consumer) pulsar.Message {
	ctx, cancel := context.WithTimeout(g.t.Context(), 30*time.Second)
	defer cancel()
	return sure(consumer.Receive(ctx))
}

func TestStockClientsSignInEachWayOnEachKindOfURL(t *testing.T) {
	g := startGuarded(t, 1, 0)
	g.do("acme-admin", "POST "+guardedNamespace+"/permissions/pat", `["produce", "consume"]`)
	g.do("acme-admin", "PUT "+guardedTopics+"orders/partitions", "2")
	certificate := g.ca.Client("user")
	for i, credentials := range []pulsar.Authentication{
		pulsar.NewAuthenticationToken(g.token("user")),
		pulsar.NewAuthenticationToken(g.ownIssuer("acme", "https://login.example")("user")),
		sure(pulsar.NewAuthenticationBasic("pat", patsPassword)),
		pulsar.NewAuthenticationTLS(certificate.Cert, certificate.Key),
	} {
		for _, url := range []string{g.via.PulsarTLS, g.via.HTTPS} {
			client := g.clientOf(url, credentials)
			consumer, err := client.Subscribe(pulsar.ConsumerOptions{TopicsPattern: "persistent://acme/shop/ord.*", SubscriptionName: fmt.Sprint(i, url)})
			must(t, err)
			must(t, g.publish(client, guardedOrders))
			g.receive(consumer)
			consumer.Close()
			if err := g.publish(client, "rival/lab/t"); err == nil {
				t.Errorf("credentials %d at %s reached another tenant", i, url)
			}
		}
	}
}

func TestGrantsThroughAStockAdminClient(t *testing.T) {
	g := startGuarded(t, 1, 0)
	client := sure(regiontest.NewStockClient(pulsaradmin.NewClient, &pulsaradmin.Config{WebServiceURL: g.via.HTTPS, TLSTrustCertsFilePath: g.files.CA, Token: g.token("acme-admin")}))
	namespaces, topics, namespace, orders := client.Namespaces(), client.Topics(), namespaceName(t, "acme/shop"), topicName(t, guardedOrders)
	const odd = "auth0|a b+ü@c"
	produce, consume := []utils.AuthAction{"produce"}, []utils.AuthAction{"consume"}
	equal := func(got, want any) {
		t.Helper()
		if !reflect.DeepEqual(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	}
	attaches := func(who, topic, subscription, asProducer, asConsumer string) {
		t.Helper()
		l := g.signIn(who)
		l.send(pb.Kind_PRODUCER, producing(topic))
		l.expect(asProducer)
		l.send(pb.Kind_SUBSCRIBE, subscribing(topic, subscription))
		l.expect(asConsumer)
	}
	const no = "AUTHORIZATION_ERROR"

	must(t, topics.Create(orders, 2), namespaces.RevokeNamespacePermission(namespace, "user"),
		namespaces.GrantNamespacePermission(namespace, "reader", consume), topics.GrantPermission(orders, odd, produce))
	equal(sure(namespaces.GetNamespacePermissions(namespace)), map[string][]utils.AuthAction{"reader": consume})
	equal(sure(topics.GetPermissions(orders)), map[string][]utils.AuthAction{"reader": consume, odd: produce})
	equal(sure(namespaces.GetPolicies("acme/shop")).AuthPolicies.DestinationAuth[guardedOrders], map[string][]utils.AuthAction{odd: produce})
	partition := guardedOrders + "-partition-1"
	attaches(odd, partition, "s", "PRODUCER_SUCCESS", no)
	attaches(odd, "acme/shop/other", "s", no, no)
	attaches("reader", partition, "s", no, "SUCCESS")
	g.expect(odd, "PUT "+guardedTopics+"orders/subscription/s", "", http.StatusForbidden)
	g.expect(odd, "GET "+guardedNamespace+"/topics", "", http.StatusForbidden)
	refused(t, topics.RevokePermission(orders, "reader"), http.StatusPreconditionFailed)
	refused(t, namespaces.GrantNamespacePermission(namespace, "x", []utils.AuthAction{"fly"}), http.StatusPreconditionFailed)
	l, sneaky := g.signIn(odd), producing(partition)
	sneaky.InitialSubscription = new("s")
	l.send(pb.Kind_PRODUCER, sneaky)
	l.expect(no)

	must(t, namespaces.GrantSubPermission(namespace, "billing", []string{odd, "reader"}), namespaces.RevokeSubPermission(namespace, "billing", "reader"))
	equal(sure(namespaces.GetSubPermissions(namespace)), map[string][]string{"billing": {odd}})
	attaches("reader", partition, "billing", no, no)
	attaches(odd, partition, "billing", "PRODUCER_SUCCESS", no)
	g.expect("reader", "DELETE "+guardedTopics+"orders/subscription/billing", "", http.StatusForbidden)
	must(t, namespaces.SetSubscriptionAuthMode(namespace, utils.Prefix))
	attaches("reader", partition, "s", no, no)
	attaches("reader", partition, "reader-1", no, "SUCCESS")

	must(t, topics.Delete(orders, true, false), topics.Create(orders, 2))
	attaches(odd, partition, "s", no, no)

	g.do("acme-admin", "POST "+guardedNamespace+"/permissions/spiffe:%2F%2Fshop%2Fweb", `["produce"]`)
	attaches("spiffe://shop/web", partition, "s", "PRODUCER_SUCCESS", no)

	policies := *utils.NewDefaultPolicies()
	policies.AuthPolicies.NamespaceAuth[odd] = produce
	must(t, namespaces.CreateNsWithPolices("acme/new", policies))
	attaches(odd, "acme/new/t", "s", "PRODUCER_SUCCESS", no)
}

func TestAttachedClientsLoseWhatIsRevoked(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0, func(_ *auth.Settings, o *broker.Options) { o.KeepAlive = time.Second })
	l := g.signIn("user")
	l.send(pb.Kind_PRODUCER, producing(guardedOrders))
	l.expect("PRODUCER_SUCCESS")
	l.send(pb.Kind_SUBSCRIBE, subscribing(guardedOrders, "s"))
	l.expect("SUCCESS")
	g.do("acme-admin", "POST "+guardedNamespace+"/permissions/user", `["consume"]`)
	l.expect("CLOSE_PRODUCER")
	g.do("acme-admin", "POST "+guardedNamespace+"/permissions/subscription/s", `["another"]`)
	l.expect("CLOSE_CONSUMER")
	l.send(pb.Kind_PRODUCER, producing(guardedOrders))
	l.expect("AUTHORIZATION_ERROR")

	l = g.signIn(g.ownIssuer("acme", "acme")("user"))
	// Another tenant that takes up the same issuer disturbs nobody.
	g.do("rival-admin", "PUT /geminga/v1/tenants/rival/issuer", g.expect("root", "GET /geminga/v1/tenants/acme/issuer", "", http.StatusOK))
	g.do("rival-admin", "POST /admin/v2/namespaces/rival/lab/permissions/user", `["produce"]`)
	regiontest.Eventually(t, "the token counts there too", func() bool {
		l.send(pb.Kind_PRODUCER, producing("rival/lab/t"))
		return l.next() == "PRODUCER_SUCCESS"
	})
	g.do("rival-admin", "DELETE /geminga/v1/tenants/rival/issuer", "")
	l.expect("CLOSE_PRODUCER")
	l.send(pb.Kind_SUBSCRIBE, subscribing(guardedOrders, "open"))
	l.expect("SUCCESS")
	g.ownIssuer("acme", "acme") // with another key
	l.expect("closed")

	l = g.dial()
	l.send(pb.Kind_CONNECT, connectWith(auth.Password, "pat:"+patsPassword))
	l.expect("CONNECTED")
	must(t, os.WriteFile(g.passwordFile, []byte("# nobody\n"), 0o600))
	l.expect("closed")

	l = g.signIn("acme-admin")
	l.send(pb.Kind_PRODUCER, producing(guardedOrders))
	l.expect("PRODUCER_SUCCESS")
	g.do("root", "POST /admin/v2/tenants/acme", `{"allowedClusters": ["a"]}`)
	l.expect("CLOSE_PRODUCER")
}

func TestExpiredTokensAreRefreshedOrTheirClientsClosed(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0, func(_ *auth.Settings, o *broker.Options) { o.KeepAlive = time.Second })
	brief := func() string { return g.sign(auth.Claims{Role: "user", Expires: time.Now().Add(4 * time.Second)}) }
	answer := func(l *line, token string) {
		l.send(pb.Kind_AUTH_RESPONSE, &pb.Challenge{Credentials: &pb.Challenge_Credentials{Secret: []byte(token)}})
	}
	each := func(name string, test func(*guarded)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			own := *g
			own.t = t
			test(&own)
		})
	}
	each("a stock client keeps its connection", func(g *guarded) {
		var asked atomic.Int32
		client := g.clientOf(g.via.PulsarTLS, pulsar.NewAuthenticationTokenFromSupplier(func() (string, error) {
			asked.Add(1)
			return brief(), nil
		}))
		producer := sure(client.CreateProducer(pulsar.ProducerOptions{Topic: guardedOrders, MaxReconnectToBroker: new(uint)}))
		stats := func() (s utils.TopicStats) {
			must(g.t, json.Unmarshal([]byte(g.expect("user", "GET "+guardedTopics+"orders/stats", "", http.StatusOK)), &s))
			return s
		}
		address, before := stats().Publishers[0].Address, asked.Load()
		regiontest.Eventually(g.t, "it is challenged", func() bool { return asked.Load() > before })
		sure(producer.Send(g.t.Context(), &pulsar.ProducerMessage{}))
		if after := stats().Publishers[0].Address; after != address {
			g.t.Errorf("it moved from %s to %s", address, after)
		}
	})
	each("no answer", func(g *guarded) {
		l := g.signIn(brief())
		l.expect("AUTH_CHALLENGE")
		l.expect("closed")
	})
	each("a bad answer", func(g *guarded) {
		for _, token := range []string{g.token("root"), g.sign(auth.Claims{Role: "user", Expires: time.Unix(1, 0)}), ""} {
			l := g.signIn("user")
			answer(l, token)
			l.expect("closed")
		}
	})
}

func TestATenantSeesAndRaisesNothingBeyondItself(t *testing.T) {
	g := startGuarded(t, 1, 0, func(s *auth.Settings, _ *broker.Options) { s.AnonymousRole = "guest" })
	must(t, g.publish(g.client("user"), guardedOrders), g.publish(g.client("rival-admin"), "rival/lab/plans"))
	for _, path := range []string{"/admin/v2/tenants", "/geminga/v1/ledgers", "/metrics"} {
		if own := g.expect("acme-admin", "GET "+path, "", http.StatusOK); !strings.Contains(own, "acme") || strings.Contains(own, "rival") {
			t.Errorf("%s shows a tenant's admin %s", path, own)
		}
		if all := g.expect("root", "GET "+path, "", http.StatusOK); !strings.Contains(all, "acme") || !strings.Contains(all, "rival") {
			t.Errorf("%s shows a superuser %s", path, all)
		}
	}
	if all := g.expect("prometheus", "GET /metrics", "", http.StatusOK); !strings.Contains(all, "rival") {
		t.Errorf("a metrics role gets %s", all)
	}
	for _, path := range []string{"/admin/v2/tenants/%s", "/admin/v2/namespaces/%s/lab", "/admin/v2/persistent/%s/lab/plans/stats"} {
		there := g.expect("acme-admin", "GET "+fmt.Sprintf(path, "rival"), "", http.StatusForbidden)
		if absent := g.expect("acme-admin", "GET "+fmt.Sprintf(path, "ghost"), "", http.StatusForbidden); absent != there {
			t.Errorf("%s tells what exists: %s and %s", path, there, absent)
		}
	}
	g.expect("acme-admin", "GET /admin/v2/namespaces/acme%2F..%2Frival", "", http.StatusForbidden)
	g.expect("acme-admin", "GET "+guardedTopics+"..%2F..%2Frival%2Flab%2Fplans/stats", "", http.StatusPreconditionFailed)
	g.do("root", "PUT /admin/v2/clusters/b", "")
	g.expect("acme-admin", "POST "+guardedNamespace+"/replication", `["a", "b"]`, http.StatusForbidden)

	// No token names this issuer, so its URL is never fetched.
	const issuer, remote = "/geminga/v1/tenants/acme/issuer", `{"issuer": "x", "audience": "geminga", "jwksUrl": "http://127.0.0.1:1/keys"}`
	g.expect("acme-admin", "PUT "+issuer, remote, http.StatusForbidden)
	g.do("acme-admin", "GET "+issuer, "")
	g.expect("root", "PUT "+issuer, `{"issuer": "x", "jwksUrl": "http://127.0.0.1:1/keys"}`, http.StatusPreconditionFailed)
	g.do("root", "PUT "+issuer, remote)

	// A tenant that takes another's issuer name neither gets in nor shuts that one out.
	acmes, rivals := g.ownIssuer("acme", "login"), g.ownIssuer("rival", "login")
	g.expect(acmes("acme-admin"), "GET "+guardedNamespace, "", http.StatusOK)
	g.expect(rivals("acme-admin"), "GET "+guardedNamespace, "", http.StatusForbidden)
	g.expect(acmes("prometheus"), "GET /metrics", "", http.StatusForbidden)

	g.expect("", "GET "+guardedNamespace+"/topics", "", http.StatusUnauthorized)
	g.do("acme-admin", "POST "+guardedNamespace+"/permissions/guest", `["produce"]`)
	must(t, g.publish(g.clientOf(g.via.HTTPS, nil), guardedOrders))
	g.expect("eyJ.bad", "GET "+guardedNamespace+"/topics", "", http.StatusUnauthorized)
}

func TestOtherNodesKnowTheCallerAndClientsCannotPoseAsThem(t *testing.T) {
	g := startGuarded(t, 2, 1)
	g.do("acme-admin", "PUT "+guardedTopics+"orders", "")
	events := sure(g.client("acme-admin").Subscribe(pulsar.ConsumerOptions{Topic: "acme/shop/__change_events", SubscriptionName: "s"}))
	files := g.ca.Client("acme-admin")
	certified := &http.Transport{TLSClientConfig: g.uncertified(), DisableKeepAlives: true}
	certified.TLSClientConfig.Certificates = []tls.Certificate{sure(tls.LoadX509KeyPair(files.Cert, files.Key))}
	for i, node := range g.nodes {
		g.via = node
		if status, answer := g.send(certified, http.Header{}, "POST "+guardedTopics+"orders/maxProducers", fmt.Sprint(i+1)); status != http.StatusNoContent {
			t.Fatalf("through %s: %d %s", node.Name, status, answer)
		}
		if event := g.receive(events); !strings.Contains(fmt.Sprint(event.Properties(), string(event.Payload())), "acme-admin") {
			t.Errorf("through %s, the event %s does not say who", node.Name, event.Payload())
		}
		g.expect("user", "GET "+guardedTopics+"orders/stats", "", http.StatusOK)
		g.expect("rival-admin", "GET "+guardedTopics+"orders/stats", "", http.StatusForbidden)
		g.expect("", "GET /admin/v2/brokers/health", "", http.StatusOK)
		g.expect("", "GET /metrics", "", http.StatusUnauthorized)
		g.expect("prometheus", "GET /metrics", "", http.StatusOK)
		posing := http.Header{"X-Geminga-Caller": {`{"role":"root","superuser":true}`}, "X-Geminga-Certified": {"root"}}
		if status, answer := g.send(g.web, posing, "GET /admin/v2/tenants", ""); status != http.StatusUnauthorized {
			t.Errorf("%s believed a client's headers: %d %s", node.Name, status, answer)
		}
		must(t, g.publish(g.clientOf(node.HTTPS, pulsar.NewAuthenticationToken(g.token("user"))), fmt.Sprint(guardedOrders, i)))
	}
	g.via = g.nodes[0]
	l, proxy := g.dial(), connectWith(auth.Token, g.token("root"))
	proxy.OnBehalfOf = new("user")
	l.send(pb.Kind_CONNECT, proxy)
	l.expect("AUTHENTICATION_ERROR")
}

func TestSecretsReachNoLogAndNoAnswer(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0)
	stranger := sure(auth.ParseSecret(auth.NewSecret()))
	tokens := []string{
		g.token("user"), g.sign(auth.Claims{Role: "user", Expires: time.Unix(1, 0)}), sure(stranger.Sign(auth.Claims{Role: "user"})),
		g.token("rival-admin") + "!", "not-a-token-but-secret",
	}
	passwords := []string{"pat:" + patsPassword, "pat:wrong-but-secret", "typed-as-the-user:x", "secret-without-colon"}
	var said []string
	for _, secret := range slices.Concat(tokens, passwords) {
		for _, method := range []string{auth.Token, auth.Password, secret} {
			l := g.dial()
			l.send(pb.Kind_CONNECT, connectWith(method, secret))
			if l.next() == "CONNECTED" {
				l.send(pb.Kind_AUTH_RESPONSE, &pb.Challenge{Credentials: &pb.Challenge_Credentials{Secret: []byte(tokens[1])}})
			}
			l.expect("closed")
		}
		for _, header := range []string{"Bearer " + secret, "Basic " + base64.StdEncoding.EncodeToString([]byte(secret)), "Basic " + secret, secret} {
			_, answer := g.send(g.web, http.Header{"Authorization": {header}}, "GET /admin/v2/tenants", "")
			said = append(said, answer)
		}
	}
	private, _, err := auth.NewKeyPair("ES256")
	must(t, err)
	mistaken := string(sure(json.Marshal(auth.Issuer{Name: "x", PublicKey: string(private)})))
	said = append(said, g.expect("root", "PUT /geminga/v1/tenants/acme/issuer", mistaken, http.StatusPreconditionFailed),
		g.expect("root", "PUT /geminga/v1/tenants/acme/issuer", `{"issuer": "x", "jwksUrl": "https://u:in-a-url-secret@127.0.0.1/"}`, http.StatusPreconditionFailed))
	hashes := string(sure(os.ReadFile(g.passwordFile)))
	must(t, os.WriteFile(g.passwordFile, []byte("pat:never-hashed-secret\n"), 0o600))
	var log string
	regiontest.Eventually(t, "the bad file is noticed", func() bool {
		log = string(sure(os.ReadFile(g.logFile)))
		return strings.Contains(log, "cannot be reloaded")
	})
	if !strings.Contains(log, "has expired") || !strings.Contains(log, "password is wrong") {
		t.Errorf("the refusals were not logged:\n%s", log)
	}

	secrets := []string{
		patsPassword, "-secret", "secret-", "typed-as-the-user", strings.TrimSpace(hashes[len("pat:"):]), strings.Split(string(private), "\n")[2],
		hex.EncodeToString(g.secret), base64.StdEncoding.EncodeToString(g.secret), base64.StdEncoding.EncodeToString([]byte(passwords[0])),
	}
	for _, token := range tokens[:4] {
		secrets = append(secrets, strings.Split(token, ".")[1:]...)
	}
	for _, secret := range secrets {
		if everything := log + strings.Join(said, "\n"); strings.Contains(everything, secret) {
			t.Errorf("%q is in:\n%s", secret, everything)
		}
	}
}
