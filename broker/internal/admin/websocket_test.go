package admin_test

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/geminga-mq/geminga/internal/auth"
)

func TestSocketsAreGuardedOnEveryNode(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 2, 1)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	dial := func(node int, path string, over *http.Transport, header http.Header) (*websocket.Conn, int) {
		t.Helper()
		conn, response, err := websocket.Dial(ctx, g.nodes[node].HTTPS+"/ws/v2/"+path, &websocket.DialOptions{HTTPClient: &http.Client{Transport: over}, HTTPHeader: header})
		if response == nil {
			t.Fatal(err)
		}
		if err == nil {
			t.Cleanup(func() { _ = conn.CloseNow() })
		} else {
			response.Body.Close()
		}
		return conn, response.StatusCode
	}
	expect := func(conn *websocket.Conn, want string) {
		t.Helper()
		if _, frame, err := conn.Read(ctx); !strings.Contains(string(frame), want) {
			t.Fatalf("got %q and %v, want %s", frame, err, want)
		}
	}
	expectClose := func(conn *websocket.Conn, want websocket.StatusCode) {
		t.Helper()
		if _, _, err := conn.Read(ctx); websocket.CloseStatus(err) != want {
			t.Fatalf("got %v, want the socket closed with %d", err, want)
		}
	}
	const producer, consumer = "producer/persistent/acme/shop/orders", "consumer/persistent/acme/shop/orders/s"
	g.do("acme-admin", "POST "+guardedNamespace+"/permissions/pat", `["consume"]`)
	g.do("acme-admin", "POST "+guardedNamespace+"/permissions/certified", `["produce"]`)
	files := g.ca.Client("certified")
	certified := &http.Transport{TLSClientConfig: g.uncertified()}
	certified.TLSClientConfig.Certificates = []tls.Certificate{sure(tls.LoadX509KeyPair(files.Cert, files.Key))}
	defer certified.CloseIdleConnections()
	password := "Basic " + base64.StdEncoding.EncodeToString([]byte("pat:"+patsPassword))
	const elsewhere = "https://elsewhere.example"

	// The last node is no broker, and one of the others does not own the topic.
	reading, _ := dial(2, consumer, g.web, http.Header{"Authorization": {password}})
	for node := range g.nodes {
		for _, attempt := range []struct {
			path   string
			over   *http.Transport
			header http.Header
			want   int
		}{
			{producer, g.web, nil, 401},
			{producer + "?token=forged", g.web, nil, 401},
			{producer + "?token=" + g.token("rival-admin"), g.web, nil, 403},
			{producer, g.web, http.Header{"Authorization": {password}}, 403},
			{consumer, certified, nil, 403},
			{producer, certified, http.Header{"Origin": {elsewhere}}, 403},
			{producer, certified, nil, 101},
			{producer + "?token=" + g.token("user"), g.web, http.Header{"Origin": {elsewhere}}, 101},
		} {
			conn, status := dial(node, attempt.path, attempt.over, attempt.header)
			if status != attempt.want {
				t.Fatalf("node %d, %.60s with %v: got %d, want %d", node, attempt.path, attempt.header, status, attempt.want)
			}
			if conn != nil {
				must(t, conn.Write(ctx, websocket.MessageText, []byte(`{"payload": "aGk="}`)))
				expect(conn, `"ok"`)
				expect(reading, `"aGk="`)
				_ = conn.CloseNow()
			}
		}
	}
	g.do("acme-admin", "DELETE "+guardedNamespace+"/permissions/pat", "")
	expectClose(reading, 4006)

	for validFor := 2 * time.Second; ; validFor *= 2 {
		// On a slow machine, it may expire before the socket is open.
		if brief, status := dial(0, producer+"?token="+g.sign(auth.Claims{Role: "user", Expires: time.Now().Add(validFor)}), g.web, nil); status != 401 {
			expectClose(brief, 4005)
			break
		}
	}
}
