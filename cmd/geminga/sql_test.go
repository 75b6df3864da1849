package main

import (
	"context"
	"crypto/rand"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func invoke(ctx context.Context, args ...string) (code int, stdout, stderr string) {
	var out, problems strings.Builder
	root := rootCommand()
	root.SetArgs(args)
	root.SetIn(strings.NewReader("line\n"))
	root.SetOut(&out)
	root.SetErr(&problems)
	return execute(ctx, root), out.String(), problems.String()
}

// wantRows compares a query's CSV, without its heading and quotes, and with "|" between rows.
func wantRows(t *testing.T, query, want string) {
	t.Helper()
	code, stdout, stderr := invoke(t.Context(), "sql", "--csv", query)
	records, err := csv.NewReader(strings.NewReader(stdout)).ReadAll()
	if code != 0 || err != nil {
		t.Errorf("%s: exit %d with %q, %v", query, code, stderr, err)
		return
	}
	var rows []string
	for _, record := range records[1:] {
		rows = append(rows, strings.Join(record, ","))
	}
	if got := strings.Join(rows, "|"); got != want {
		t.Errorf("%s:\n got %s\nwant %s", query, got, want)
	}
}

// publisher returns a way to publish with the stock client to the node of adminOfStandalone.
func publisher(t *testing.T) func(pulsar.ProducerOptions, ...*pulsar.ProducerMessage) {
	client, err := regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{URL: os.Getenv("GEMINGA_URL"), Logger: log.DefaultNopLogger()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return func(options pulsar.ProducerOptions, messages ...*pulsar.ProducerMessage) {
		t.Helper()
		options.BatchingMaxPublishDelay = time.Hour
		producer, err := client.CreateProducer(options)
		if err != nil {
			t.Fatal(err)
		}
		defer producer.Close()
		for _, m := range messages {
			producer.SendAsync(t.Context(), m, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
				if err != nil {
					t.Error(err)
				}
			})
		}
		if err := producer.FlushWithCtx(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
}

func TestSQL(t *testing.T) {
	adminOfStandalone(t)
	publish := publisher(t)
	type message = pulsar.ProducerMessage

	expect(t, "admin topics create-partitioned-topic orders -p 3", 0, "")
	var orders []*message
	for i := range 3000 {
		orders = append(orders, &message{Key: fmt.Sprint("user-", i%10), Payload: fmt.Appendf(nil, `{"n": %d}`, i), Properties: map[string]string{"odd": fmt.Sprint(i % 2)}})
	}
	publish(pulsar.ProducerOptions{Topic: "orders", CompressionType: pulsar.ZSTD}, orders[:1500]...)
	publish(pulsar.ProducerOptions{Topic: "orders", DisableBatching: true}, orders[1500:]...)
	wantRows(t, `SELECT count(*), count(DISTINCT id), sum(value->>'n'), sum(properties->>'odd'), count(DISTINCT partition), min(origin)
		FROM "public/default/orders" WHERE time > datetime('now', '-1 hour')`, "3000,3000,4498500,1500,3,standalone")

	const user = `{"type": "record", "name": "User", "fields": [{"name": "name", "type": "string"}%s]}`
	publish(pulsar.ProducerOptions{Topic: "users", Schema: pulsar.NewAvroSchema(fmt.Sprintf(user, ""), nil)},
		&message{Key: "user-1", Value: map[string]any{"name": "first"}})
	publish(pulsar.ProducerOptions{Topic: "users", Schema: pulsar.NewAvroSchema(fmt.Sprintf(user, `, {"name": "age", "type": "int", "default": 0}`), nil)},
		&message{Key: "user-2", Value: map[string]any{"name": "second", "age": 7}}, &message{Key: "user-3", Payload: []byte{0xff}})
	wantRows(t, `SELECT schema_version, value, error IS NULL FROM users`, `0,{"name":"first"},1|1,{"name":"second","age":7},1|1,x'ff',0`)
	wantRows(t, `WITH totals AS (SELECT orders.key, count(*) AS n FROM orders, json_each(properties) GROUP BY 1)
		SELECT u.value->>'name', n FROM totals JOIN "persistent://public/default/users" u USING (key) WHERE error IS NULL ORDER BY 1; -- done`, "first,300|second,300")

	large := strings.Repeat(rand.Text(), 400)
	publish(pulsar.ProducerOptions{Topic: "odd", DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 1000},
		&message{Key: "large", Payload: []byte(large)}, &message{Key: "null"}, &message{Payload: []byte{}}, &message{Key: "bytes", Payload: []byte{0, 1}})
	wantRows(t, `SELECT key, typeof(value), length(value), value = '`+large+`' FROM odd`, "large,text,10400,1|null,null,,|,text,0,0|bytes,blob,2,0")

	expect(t, "admin topics create empty", 0, "")
	wantRows(t, `SELECT count(*) FROM empty`, "0")
	wantRows(t, `SELECT count(*) FROM "public/default/__change_events"`, "0")
	expect(t, "admin topicPolicies set-max-producers users -p 4", 0, "")
	expect(t, "admin topicPolicies remove-max-producers users", 0, "")
	wantRows(t, `SELECT region, topic, scope, policy, action, value FROM "public/default/__change_events" WHERE time > date('now', '-1 day')`,
		"standalone,public/default/users,local,maxProducersPerTopic,set,4|standalone,public/default/users,local,maxProducersPerTopic,remove,")
	expect(t, "admin namespaces create public/shop", 0, "")
	expect(t, "admin namespaces set-message-ttl public/shop --messageTTL 60", 0, "")
	expect(t, "admin namespaces set-message-ttl public/absent --messageTTL 60", 1, "does not exist")
	expect(t, "admin namespaces delete public/shop", 0, "")
	wantRows(t, `SELECT namespace, policy, action, iif(action = 'set', value, '') FROM __admin_changes`,
		"public/shop,,create,|public/shop,messageTTL,set,60|public/shop,,remove,")

	if code, _, _ := invoke(t.Context(), "sql", "SELECT * FROM absent"); code != 1 {
		t.Errorf("a topic that does not exist: exit %d", code)
	}
	if topics := expect(t, "admin topics list public/default", 0, "users"); strings.Contains(topics, "absent") {
		t.Errorf("a query made a topic: %s", topics)
	}
	if subscriptions := expect(t, "admin topics subscriptions users", 0, ""); subscriptions != "" {
		t.Errorf("a query left the subscriptions %s", subscriptions)
	}
}

func TestSQLOnlyReads(t *testing.T) {
	t.Chdir(t.TempDir())
	for query, want := range map[string]string{
		`ATTACH 'made.db' AS x`:                   "only reads",
		`/* SELECT */ VACUUM INTO 'made.db'`:      "only reads",
		`PRAGMA writable_schema = ON`:             "only reads",
		`CREATE TABLE t AS SELECT 1`:              "only reads",
		`WITH x AS (SELECT 1) DELETE FROM orders`: "only reads",
		`EXPLAIN PRAGMA temp_store = MEMORY`:      "only reads",
		`SELECT * FROM pragma_optimize`:           "only reads",
		`SELECT load_extension('made')`:           "only reads",
		`SELECT ';'; ATTACH 'made.db' AS x`:       "one statement",
		`SELECT 1 FROM "a/b/c", "a/b/C"`:          "cannot tell",
		`SELECT * FROM main.orders`:               "double quotes",
		`SELECT ?`:                                "parameter",
		`SELECT json('{')`:                        "json_valid",
		` ; -- nothing`:                           "empty",
	} {
		if code, stdout, stderr := invoke(t.Context(), "sql", query); code != 1 || stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%s: exit %d with %q %q, want %q", query, code, stdout, stderr, want)
		}
	}
	if made, _ := os.ReadDir("."); len(made) > 0 {
		t.Errorf("a query made %v", made)
	}
}

func TestResultsStayText(t *testing.T) {
	const query = `SELECT '=1+1' AS "@a", ' -2' AS b, -3 AS b, char(27, 91, 155, 8238, 13) AS c, 'x,"y"' || char(10) AS d, NULL AS e, x'00ff' AS f, 0.5 AS g`
	for flag, want := range map[string]string{
		"--csv":        `"'@a","b","b","c","d","e","f","g"` + "\n" + `"'=1+1","' -2",-3,"\x1b[\u009b\u202e\r","x,""y""` + "\n" + `",,x'00ff',0.5` + "\n",
		"--json":       "[\n" + `{"@a":"=1+1","b":" -2","b:2":-3,"c":"\u001b[\u009b\u202e\r","d":"x,\"y\"\n","e":null,"f":"AP8=","g":0.5}` + "\n]\n",
		"--json=false": "@a    b    b   c                    d        e     f        g\n" + `=1+1   -2  -3  \x1b[\u009b\u202e\r  x,"y"\n  NULL  x'00ff'  0.5` + "\n",
	} {
		if _, got, stderr := invoke(t.Context(), "sql", flag, query); got != want || flag == "--json" && !json.Valid([]byte(got)) {
			t.Errorf("%s: %s\n got %s\nwant %s", flag, stderr, got, want)
		}
	}
}

func TestCSVHasNoFormulaUnderAnotherSeparator(t *testing.T) {
	for text, want := range map[string]string{
		"a;=1+1;":      `"a;'=1+1;"`,
		`a; "@b`:       `"a; ""'@b"`,
		"a\t+1\n-2":    "\"a\t'+1\n'-2\"",
		"=a;=b":        `"'=a;'=b"`,
		"a=1; b=-2, c": `"a=1; b=-2, c"`,
	} {
		_, got, stderr := invoke(t.Context(), "sql", "--csv", "SELECT '"+text+"' AS v")
		if got != `"v"`+"\n"+want+"\n" {
			t.Errorf("%q: %s\n got %s\nwant %s", text, stderr, got, want)
		}
	}
}
