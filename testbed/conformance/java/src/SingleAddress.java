import static java.util.concurrent.TimeUnit.SECONDS;

import java.util.ArrayList;
import java.util.List;
import java.util.regex.Pattern;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.PulsarClientException;
import org.apache.pulsar.client.api.Schema;

/** Clients that know one port for each region, of which west has three nodes, and clients that name a listener. */
final class SingleAddress extends Failover {
    public void partitionsOverBinary() throws Exception {
        partitions("WEST_PULSAR");
    }

    public void partitionsOverHttp() throws Exception {
        partitions("WEST_HTTP");
    }

    /** The partitions have several owners, and each message is larger than what a relay holds at once. */
    private void partitions(String url) throws Exception {
        String path = "/admin/v2/persistent/public/default/" + name;
        call("WEST_HTTP", "PUT", path + "/partitions", "8");
        PulsarClient client = connect(url);
        Consumer<String> consumer = consumer(client, Schema.STRING).topic(topic()).subscribe();
        List<String> values = numbers(0, 40).stream().map(number -> number.repeat(20_000)).toList();
        send(client.newProducer(Schema.STRING).topic(topic()).enableBatching(false).create(), values);
        List<String> received = new ArrayList<>();
        while (received.size() < values.size()) {
            received.add(next(consumer).getValue());
        }
        same(received.stream().sorted().toList(), values);
        for (int i = 0; i < 8; i++) {
            cameThroughTheBalancer("WEST_HTTP", topic() + "-partition-" + i);
        }
    }

    public void movedOverBinary() throws Exception {
        moved("EAST_PULSAR");
    }

    public void movedOverHttp() throws Exception {
        moved("EAST_HTTP");
    }

    private void moved(String url) throws Exception {
        makeNamespace();
        Traffic traffic = new Traffic(url, "t");
        awaitServed(traffic, "east");
        traffic.runDuring(geminga("failover", "public/" + name, "--from", "east", "--to", "west", "--url", given("WEST_HTTP")));
        awaitServed(traffic, "west");
        traffic.runDuring(geminga("admin", "namespaces", "unload", "public/" + name, "--url", given("WEST_HTTP")));
        awaitServed(traffic, "west");
        traffic.runDuring(geminga("failover", "public/" + name, "--undo", "--url", given("WEST_HTTP")));
        awaitServed(traffic, "east");
        same(traffic.read, numbers(0, traffic.receipts.size()));
        traffic.awaitStoredOnceIn("WEST", "EAST");
    }

    /** Each node of west is killed in turn, which is every relay and every owner. Then it takes over from east. */
    public void lostNodesAndThenARegion() throws Exception {
        makeNamespace();
        List<Traffic> all = List.of(new Traffic("WEST_PULSAR", "binary"), new Traffic("WEST_HTTP", "http"));
        for (String node : List.of("west-1", "west-2", "west-3")) {
            all.get(0).runDuring(geminga("fault", "--dir", given("DEPLOYMENT"), "kill", node));
            for (Traffic traffic : all) {
                awaitServed(traffic, "west");
            }
            all.get(1).runDuring(geminga("fault", "--dir", given("DEPLOYMENT"), "start", node));
        }

        String path = "/admin/v2/namespaces/public/" + name, lookup = "/lookup/v2/topic/persistent/public/" + name + "/binary";
        call("WEST_HTTP", "POST", path + "/replication", """
                ["west", "east", "third"]""");
        call("WEST_HTTP", "POST", path + "/remoteAcks", "1");
        call("WEST_HTTP", "POST", path + "/autoFailover", """
                {"regions": ["east", "west"], "afterSeconds": 3}""");
        eventually("east is the home", () -> request("WEST_HTTP", "GET", lookup, "").statusCode() == 307
                && request("THIRD_HTTP", "GET", lookup, "").statusCode() == 307 && request("EAST_HTTP", "GET", lookup, "").statusCode() == 200);
        all = List.of(new Traffic("ALL_PULSAR", "guarded-binary"), new Traffic("ALL_HTTP", "guarded-http"));
        for (Traffic traffic : all) {
            awaitServed(traffic, "east");
        }
        all.get(0).runDuring(geminga("fault", "--dir", given("DEPLOYMENT"), "kill", "east"));
        for (Traffic traffic : all) {
            awaitServed(traffic, "west");
        }
    }

    public void listenerNameOverBinary() throws Exception {
        listenerName("STANDALONE_PULSAR");
    }

    public void listenerNameOverHttp() throws Exception {
        listenerName("STANDALONE_HTTP");
    }

    private void listenerName(String url) throws Exception {
        PulsarClient client = keep(clientAt(given(url)).listenerName("outside").build());
        Producer<String> producer = client.newProducer(Schema.STRING).topic(topic()).create();
        send(producer, numbers(0, 3));
        expect(consumer(client, Schema.STRING).topic(topic()).subscribe(), numbers(0, 3));
        cameThroughTheBalancer("STANDALONE_HTTP", topic());

        // Over HTTP the client asks again until its timeout, whatever the refusal.
        PulsarClient lost = keep(clientAt(given(url)).listenerName("inside").operationTimeout(5, SECONDS).build());
        refused(PulsarClientException.class, () -> lost.newProducer().topic(topic()).create());
    }

    private void awaitServed(Traffic traffic, String region) throws Exception {
        traffic.awaitServedIn(region);
        cameThroughTheBalancer(region.toUpperCase() + "_HTTP", traffic.topic);
    }

    private static void cameThroughTheBalancer(String at, String topic) throws Exception {
        String stats = request(at, "GET", "/admin/v2/" + topic.replace("://", "/") + "/stats", "").body();
        var hosts = Pattern.compile("\"address\":\"/?([^:\"]+)").matcher(stats).results().map(found -> found.group(1));
        same(hosts.distinct().toList(), List.of(given("SOURCE")));
    }
}
